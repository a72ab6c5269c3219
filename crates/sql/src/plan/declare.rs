//! Binds a `CREATE TABLE`: its types, its generated and metadata columns, its key and its watermark.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, Schema};
use datafusion::common::DFSchema;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{
    BinaryExpr, EmptyRelation, Expr, ExprSchemable, LogicalPlan, LogicalPlanBuilder, Operator,
    TableSource, ident,
};
use datafusion::sql::planner::PlannerContext;
use datafusion::sql::sqlparser::ast::Spanned;
use freshet_config::OnError;
use freshet_core::connector::{Connection, TableRequest};
use freshet_core::options::{self, Options, Period};
use freshet_core::time::micros;
use freshet_core::{Error, Result, did_you_mean};

use super::context::Context;
use super::log::{Bound, Log, changing_watermark};
use super::types::{Types, in_micros};
use super::{Planner, relations, spelling};
use crate::current::Current;
use crate::error::{planning, span};
use crate::parse::{ColumnDef, ColumnValue, CreateTable, SqlExpr, SqlType, WatermarkDef, Word};
use crate::{ReadOptions, SourceTable, Watermark};

impl Planner {
    /// The columns of a table that is written to.
    pub fn stored_columns(&self, table: &CreateTable) -> Result<Schema> {
        // A table that names no place is taken for the lake's, which Flink's DDL doesn't mean.
        let option = |name: &str| table.with.keys.iter().find(|it| it.text == name);
        let has_place = table.is_stream || option("connection").or(option("path")).is_some();
        if let Some(key) = option("connector").filter(|_| !has_place) {
            let help = "a table names a `connection`, made by `CREATE CONNECTION`, or a `path`";
            return Err(Error::invalid("unknown option `connector`").with_help(help).at(key.span));
        }
        let computed = table.columns.iter().find(|it| it.value != ColumnValue::Stored);
        let watermark = table.watermark.as_ref().map(|it| &it.column);
        if let Some(name) = computed.map(|it| &it.name).or(watermark) {
            let message = "only a source has generated columns, metadata columns or a watermark";
            return Err(Error::invalid(message).at(name.span));
        }
        if let Some(name) = table.key.first() {
            return Err(Error::invalid("only a source has a PRIMARY KEY")
                .with_help("leave it out: a target's key is that of the query that writes it")
                .at(name.span));
        }
        self.stored(&table.columns).map(Schema::new)
    }

    pub fn stored_column(&self, name: &Word, data_type: &SqlType) -> Result<Field> {
        let (name, data_type) = (name.clone(), Some(data_type.clone()));
        let column = ColumnDef { name, data_type, nullable: true, value: ColumnValue::Stored };
        Ok(Schema::new(self.stored(&[column])?).field(0).clone())
    }

    /// Opens a declared table for reading. `options` are its own, less its connection.
    /// Errors while it is read point at its name, if it `is_at_hand` in the script. Of the columns
    /// that it doesn't declare, it has `only` some if those are given.
    pub fn source_table(
        &self,
        table: &CreateTable,
        mut options: Options,
        (name, connection): (&str, &dyn Connection),
        is_at_hand: bool,
        only: Option<&[String]>,
    ) -> Result<Arc<dyn TableSource>> {
        let read: ReadOptions = options::take(&mut options)?;
        if read.max_reject_ratio.is_some_and(|it| !(0.0..=1.0).contains(&it)) {
            return Err(Error::invalid("option `max_reject_ratio`: it must be from 0 to 1"));
        }
        let stored = self.stored(&table.columns)?;
        let keys = table.columns.iter().filter_map(|column| match &column.value {
            ColumnValue::Metadata(key) => Some(key.clone()),
            _ => None,
        });
        let request = TableRequest {
            connection: name.into(),
            columns: (!stored.is_empty()).then(|| Arc::new(Schema::new(stored))),
            metadata: keys.collect(),
            key: table.key.iter().map(|it| it.text.clone()).collect(),
            options,
        };
        let source = connection.source(&request).map_err(|error| {
            let ours = options::schema_of::<ReadOptions>();
            error.among_options(options::keys(&ours).into_iter().chain(["connection"]))
        })?;

        let given = source.schema();
        let inputs = given.fields().iter().enumerate();
        let inputs = inputs.map(|(index, it)| it.as_ref().clone().with_name(input(index)));
        let inputs =
            DFSchema::try_from(Schema::new(inputs.collect::<Vec<_>>())).map_err(planning)?;
        let log = source.log_columns();
        let stored = given.fields().len() - request.metadata.len() - log.count();
        let declared = request.columns.as_deref().filter(|_| source.followed().is_some());
        let mut bound = self.bind_columns(table, &given, declared, stored, &inputs)?;
        if let Some(only) = only {
            let is_declared = |name| table.columns.iter().any(|it| it.name.text == name);
            bound.retain(|it| {
                only.contains(it.field.name()) || is_declared(it.field.name().clone())
            });
        }
        if source.followed().is_some() {
            refuse_for_followed(table, &read)?;
        }
        let (columns, changing) =
            if log.has_deletes || (!table.key.is_empty() && source.followed().is_none()) {
                let Log { columns, declared, key } = Log::bind(table, bound, &inputs, log)?;
                (columns, Some((declared, key)))
            } else {
                (bound.into_iter().map(Bound::checked).collect(), None)
            };
        let (fields, values): (Vec<_>, Vec<_>) = columns.into_iter().unzip();
        let schema = Arc::new(Schema::new(fields));
        let watermark = match &table.watermark {
            Some(declared) => Some(self.watermark(declared, &schema, &read)?),
            None => refuse_time_options(&read).map(|()| None)?,
        };
        let source = Arc::new(SourceTable {
            name: table.name.to_string(),
            span: table.name.span.filter(|_| is_at_hand),
            values: self.prepare(values, &inputs)?,
            source,
            inputs,
            schema,
            watermark,
            // A change that is left out leaves a wrong row, and not just a missing one.
            on_error: read.on_error.or(changing.as_ref().map(|_| OnError::Fail)),
            max_reject_ratio: read.max_reject_ratio,
        });
        Ok(match changing {
            Some((declared, key)) => {
                Arc::new(Current::new(source, declared, &key).map_err(planning)?)
            }
            None => source,
        })
    }

    fn stored(&self, columns: &[ColumnDef]) -> Result<Vec<Field>> {
        let stored = columns.iter().filter(|it| it.value == ColumnValue::Stored);
        let field = |it: &ColumnDef| {
            let data_type =
                self.declared_type(it)?.ok_or_else(|| Error::internal("a column has no type"))?;
            Ok(Field::new(&it.name.text, data_type, it.nullable))
        };
        stored.map(field).collect()
    }

    fn declared_type(&self, column: &ColumnDef) -> Result<Option<DataType>> {
        let Some(sql_type) = &column.data_type else { return Ok(None) };
        let data_type = Types(self.clone()).convert(sql_type).map_err(|error| {
            let common =
                ["BIGINT", "INT", "DOUBLE", "DECIMAL", "VARCHAR", "BOOLEAN", "TIMESTAMP", "DATE"];
            let help = did_you_mean(&sql_type.to_string(), common);
            planning(error).or_help(help).at(column.name.span)
        })?;
        Ok(Some(in_micros(data_type)))
    }

    /// Each column with its value, in the order declared. Inferred columns come first. A source that
    /// has types of its own gives those, and they are cast to the `declared` ones.
    fn bind_columns(
        &self,
        table: &CreateTable,
        given: &Schema,
        declared: Option<&Schema>,
        stored: usize,
        inputs: &DFSchema,
    ) -> Result<Vec<Bound>> {
        let from_input = |index: usize| {
            let field = declared.unwrap_or(given).field(index).clone();
            // A cast looks for its column among all.
            let value = match field.data_type() == given.field(index).data_type() {
                true => Ok(ident(input(index))),
                false => ident(input(index)).cast_to(field.data_type(), inputs),
            };
            let value =
                value.map_err(|it| planning(it).context(format!("column `{}`", field.name())))?;
            Ok(Bound { needs_check: declared.is_some() && !field.is_nullable(), field, value })
        };
        let mut bound = (0..stored).map(from_input).collect::<Result<Vec<_>>>()?;
        let mut metadata = (stored..).map(|index| ident(input(index)));
        let is_generated = |it: &&ColumnDef| matches!(it.value, ColumnValue::Generated(_));
        let plain = table.columns.iter().filter(|it| !is_generated(it));
        for column in plain.chain(table.columns.iter().filter(is_generated)) {
            let name = &column.name.text;
            let value = match &column.value {
                ColumnValue::Stored => continue,
                ColumnValue::Metadata(_) => Ok(metadata.next().unwrap_or_default()),
                ColumnValue::Generated(expr) => self.generated(expr, &bound),
            };
            let typed = value.and_then(|value| {
                let computed = || value.get_type(inputs).map(in_micros).map_err(planning);
                let data_type = self.declared_type(column)?.map_or_else(computed, Ok)?;
                Ok((value.cast_to(&data_type, inputs).map_err(planning)?, data_type))
            });
            let (value, data_type) = typed.map_err(|it| it.at(column.name.span))?;
            if bound.iter().any(|it| it.field.name() == name) {
                let message = format!("the source has a column `{name}` already");
                return Err(Error::invalid(message).at(column.name.span));
            }
            let field = Field::new(name, data_type, true);
            bound.push(Bound { field, value, needs_check: !column.nullable });
        }
        bound.sort_by_key(|Bound { field, .. }| {
            table.columns.iter().position(|it| it.name.text == *field.name())
        });
        Ok(bound)
    }

    /// `expr` over the source's own columns. It may name any column in `bound`.
    fn generated(&self, expr: &SqlExpr, bound: &[Bound]) -> Result<Expr> {
        let schema = Schema::new(bound.iter().map(|it| it.field.clone()).collect::<Vec<_>>());
        let inlined = self.expr(expr, &schema)?.transform_up(|expr| match &expr {
            Expr::Column(column) => {
                Ok(Transformed::yes(bound[schema.index_of(column.name())?].value.clone()))
            }
            Expr::AggregateFunction(_)
            | Expr::WindowFunction(_)
            | Expr::Unnest(_)
            | Expr::ScalarSubquery(_) => {
                datafusion::common::plan_err!(
                    "a generated column is computed from its own row alone"
                )
            }
            _ => Ok(Transformed::no(expr)),
        });
        Ok(inlined.map_err(planning)?.data)
    }

    fn expr(&self, expr: &SqlExpr, schema: &Schema) -> Result<Expr> {
        let schema = DFSchema::try_from(schema.clone()).map_err(planning)?;
        let context = Context::new(self, None);
        let plan =
            |expr| context.sql_to_rel().sql_to_expr(expr, &schema, &mut PlannerContext::new());
        spelling::forgiving(expr, &context.keys, plan).map_err(planning)
    }

    /// Coerces and simplifies `values`, as a query's expressions are.
    fn prepare(&self, mut values: Vec<Expr>, inputs: &DFSchema) -> Result<Vec<Expr>> {
        // DataFusion would look for each plain column among all, many times.
        let computed = Vec::from_iter(values.iter_mut().filter(|it| it.try_as_col().is_none()));
        if computed.is_empty() {
            return Ok(values);
        }
        let input = LogicalPlan::EmptyRelation(EmptyRelation {
            produce_one_row: true,
            schema: Arc::new(inputs.clone()),
        });
        let named = computed
            .iter()
            .enumerate()
            .map(|(index, it)| Expr::clone(it).alias(format!("value {index}")));
        let plan = LogicalPlanBuilder::new(input)
            .project(named)
            .and_then(|it| it.build())
            .map_err(planning)?;
        let plan = self.optimize(plan, &["simplify_expressions"])?;
        for (value, prepared) in computed.into_iter().zip(plan.expressions()) {
            *value = prepared.unalias();
        }
        Ok(values)
    }

    fn watermark(
        &self,
        declared: &WatermarkDef,
        schema: &Schema,
        read: &ReadOptions,
    ) -> Result<Watermark> {
        let name = &declared.column;
        let names = schema.fields().iter().map(|it| it.name());
        let column = spelling::column(name, names, "there is no")?;
        let field = schema.field(column);
        if !matches!(field.data_type(), DataType::Timestamp(..)) {
            let message = format!(
                "a watermark needs a timestamp, and this is {}",
                Self::type_name(field.data_type())
            );
            let help =
                "add a column like `ts TIMESTAMP GENERATED ALWAYS AS (to_timestamp_millis(…))`";
            return Err(Error::invalid(message).with_help(help).at(name.span));
        }
        let is_time = |expr: &Expr| expr.try_as_col().is_some_and(|it| it.name == *field.name());
        let delay = match self.expr(&declared.expr, schema)? {
            time if is_time(&time) => Some(0),
            Expr::BinaryExpr(BinaryExpr { left, op: Operator::Minus, right }) if is_time(&left) => {
                relations::duration(*right, self.state.config_options())
            }
            _ => None,
        };
        let delay = delay.ok_or_else(|| {
            Error::invalid("a watermark is its column, less an interval of fixed length")
                .with_help(format!("write it like `{} - INTERVAL '5 seconds'`", name.text))
                .at(span(declared.expr.span()))
        })?;
        Ok(Watermark {
            column,
            delay,
            idle_timeout: micros(read.idle_timeout.unwrap_or(Period::seconds(60)).0),
            idle_advance: read.idle_advance.unwrap_or(false),
            max_future: micros(read.max_future.unwrap_or(Period::seconds(86_400)).0),
        })
    }
}

fn input(index: usize) -> String {
    format!("input {index}")
}

fn refuse_for_followed(table: &CreateTable, read: &ReadOptions) -> Result<()> {
    match &table.watermark {
        Some(watermark) => Err(changing_watermark(watermark)),
        None if read.max_reject_ratio.is_some() => Err(Error::invalid(
            "option `max_reject_ratio`: a database's rows are never rejected whole",
        )),
        None => Ok(()),
    }
}

fn refuse_time_options(read: &ReadOptions) -> Result<()> {
    let given = [
        ("idle_timeout", read.idle_timeout.is_some()),
        ("idle_advance", read.idle_advance.is_some()),
        ("max_future", read.max_future.is_some()),
    ];
    match given.into_iter().find(|(_, is_given)| *is_given) {
        Some((key, _)) => Err(Error::invalid(format!("option `{key}` needs a WATERMARK"))),
        None => Ok(()),
    }
}
