//! The `CREATE` statements.

use datafusion::sql::sqlparser::keywords::Keyword;
use datafusion::sql::sqlparser::tokenizer::Token;
use freshet_core::{Error, Result, Span};

use super::statement::{Grammar, Syntax};
use super::{
    ColumnDef, ColumnValue, CreateConnection, CreateIndex, CreateTable, CreateView, IfExists,
    PartitionDef, SqlExpr, Statement, WatermarkDef, With,
};
use crate::error::{self, not_built};
use crate::hints;

impl Grammar<'_> {
    pub fn create(&mut self) -> Result<Statement> {
        let replace = self.0.parse_keywords(&[Keyword::OR, Keyword::REPLACE]);
        if self.eat("TABLE") {
            let if_exists = self.if_exists(replace)?;
            return Ok(Statement::CreateTable(Box::new(self.table(if_exists)?)));
        }
        if self.eat("STREAM") {
            let if_exists = self.if_exists(replace)?;
            let table = CreateTable { is_stream: true, ..self.table(if_exists)? };
            if table.query.is_some() {
                let help = "declare its columns, and then `INSERT INTO` it";
                return Err(not_built("CREATE STREAM … AS").with_help(help).at(table.name.span));
            }
            return Ok(Statement::CreateTable(Box::new(table)));
        }
        let is_materialized = self.eat_all(&["MATERIALIZED", "VIEW"]);
        if is_materialized || self.eat("VIEW") {
            return self.view(replace, is_materialized).map(Statement::CreateView);
        }
        let is_unique = self.eat_all(&["UNIQUE", "INDEX"]);
        if is_unique || self.eat("INDEX") {
            return self.index(replace, is_unique).map(Statement::CreateIndex);
        }
        if self.eat("CONNECTION") {
            let (if_exists, name) = (self.if_exists(replace)?, self.word()?);
            self.expect("TYPE")?;
            let kind = self.word()?;
            let with = if self.eat("WITH") { self.with()? } else { With::default() };
            return Ok(Statement::CreateConnection(CreateConnection {
                name,
                if_exists,
                kind,
                with,
            }));
        }
        if let Some(defined) = self.defined(replace)? {
            return Ok(Statement::Define(defined.into()));
        }
        let next = self.0.peek_token().token.to_string().to_uppercase();
        let unknown =
            self.expected("TABLE, VIEW, MATERIALIZED VIEW, INDEX, STREAM, CONNECTION, PIPELINE, JOB, SECRET, FUNCTION, SEMANTIC VIEW, RETRIEVER, OBJECT TYPE, LINK TYPE or ACTION after CREATE");
        let refusal = match next.as_str() {
            "SCHEMA" | "NAMESPACE" | "DATABASE" => not_built(format!("CREATE {next}"))
                .with_help("leave it out: a namespace is created with its first table"),
            "EXTERNAL" => not_built("CREATE EXTERNAL TABLE")
                .with_help("write `CREATE TABLE name (…) WITH (path = '…')`"),
            _ => return Err(unknown),
        };
        Err(refusal.at(unknown.span()))
    }

    fn view(&mut self, replace: bool, is_materialized: bool) -> Result<CreateView> {
        let (if_exists, name) = (self.if_exists(replace)?, self.word()?);
        if self.0.peek_token_ref().token == Token::Period {
            return Err(Error::invalid("a view has a name of one word").at(name.span));
        }
        let columns = if self.at_list() { self.list(Self::word)? } else { Vec::new() };
        let span = error::span(self.0.peek_token_ref().span).map(|it| Span { end: it.start, ..it });
        let with =
            is_materialized
                .then(|| {
                    if self.eat("WITH") {
                        self.with()
                    } else {
                        Ok(With { span, ..With::default() })
                    }
                })
                .transpose()?;
        self.expect("AS")?;
        Ok(CreateView { name, if_exists, columns, with, query: self.query()?, age: self.3 })
    }

    fn index(&mut self, replace: bool, is_unique: bool) -> Result<CreateIndex> {
        let if_exists = self.if_exists(replace)?;
        if self.is_at(&["ON"]) {
            return Err(self.expected("the index's name"));
        }
        let (name, view) = (self.word()?, self.expect("ON").and_then(|()| self.name())?);
        let columns = self.list(|it| match (it.word()?, &it.0.peek_token_ref().token) {
            (column, Token::Comma | Token::RParen) => Ok(column),
            (column, _) => Err(not_built("an index on an expression, or with an order")
                .with_help("make the expression a column of the view")
                .at(column.span)),
        })?;
        Ok(CreateIndex { name, if_exists, is_unique, view, columns })
    }

    pub fn if_exists(&mut self, replace: bool) -> Result<IfExists> {
        match (replace, self.0.parse_keywords(&[Keyword::IF, Keyword::NOT, Keyword::EXISTS])) {
            (true, true) => {
                Err(Error::invalid("OR REPLACE and IF NOT EXISTS contradict each other")
                    .at(self.last_span()))
            }
            (true, false) => Ok(IfExists::Replace),
            (false, true) => Ok(IfExists::Keep),
            (false, false) => Ok(IfExists::Refuse),
        }
    }

    fn at_list(&self) -> bool {
        self.0.peek_token_ref().token == Token::LParen
    }

    fn table(&mut self, if_exists: IfExists) -> Result<CreateTable> {
        let mut table = CreateTable {
            name: self.name()?,
            is_stream: false,
            if_exists,
            columns: Vec::new(),
            key: Vec::new(),
            watermark: None,
            partitioned_by: Vec::new(),
            sorted_by: Vec::new(),
            with: With::default(),
            query: None,
        };
        if self.at_list() {
            self.list(|grammar| grammar.element(&mut table))?;
        }
        loop {
            if table.partitioned_by.is_empty() && self.eat("PARTITIONED") {
                self.expect("BY")?;
                table.partitioned_by = self.list(Self::partition)?;
            } else if table.sorted_by.is_empty() && self.eat_all(&["SORTED", "BY"]) {
                table.sorted_by = self.list(Self::sort_term)?;
            } else if table.with.keys.is_empty() && self.eat("WITH") {
                table.with = self.with()?;
            } else {
                table.query = self.eat("AS").then(|| self.query()).transpose()?;
                return Ok(table);
            }
        }
    }

    fn element(&mut self, table: &mut CreateTable) -> Result<()> {
        let is_watermark = matches!(&self.0.peek_nth_token(1).token,
            Token::Word(word) if word.keyword == Keyword::FOR);
        if is_watermark && self.eat("WATERMARK") {
            self.expect("FOR")?;
            let column = self.word()?;
            if table.watermark.is_some() {
                return Err(Error::invalid("a table has one watermark at most").at(column.span));
            }
            self.expect("AS")?;
            table.watermark = Some(WatermarkDef { column, expr: self.expr()? });
            return Ok(());
        }
        if self.eat_key(table)? {
            table.key = self.list(Self::word)?;
            self.eat_not_enforced();
            return Ok(());
        }
        let column = self.column(table)?;
        if table.columns.iter().any(|other| other.name.text == column.name.text) {
            let message = format!("the column `{}` is declared twice", column.name.text);
            return Err(Error::invalid(message).at(column.name.span));
        }
        table.columns.push(column);
        Ok(())
    }

    fn column(&mut self, table: &mut CreateTable) -> Result<ColumnDef> {
        let name = self.word()?;
        let next = self.0.peek_token().token.to_string().to_uppercase();
        if next == "ROW" && self.0.peek_nth_token(1).token == Token::Lt {
            let span = error::span(self.0.peek_token_ref().span);
            return Err(Error::invalid("there is no type `ROW`").with_help(hints::STRUCT).at(span));
        }
        let is_typed = !matches!(next.as_str(), "AS" | "GENERATED" | "METADATA");
        let data_type = is_typed.then(|| self.0.parse_data_type()).transpose().syntax()?;
        let mut column = ColumnDef { name, data_type, nullable: true, value: ColumnValue::Stored };
        loop {
            let is_stored = column.value == ColumnValue::Stored;
            if self.eat_key(table)? {
                table.key = vec![column.name.clone()];
                self.eat_not_enforced();
            } else if self.0.parse_keywords(&[Keyword::NOT, Keyword::NULL]) {
                column.nullable = false;
            } else if is_stored
                && (self.0.parse_keywords(&[Keyword::GENERATED, Keyword::ALWAYS, Keyword::AS])
                    || self.eat("AS"))
            {
                column.value = ColumnValue::Generated(Box::new(self.generated()?));
            } else if is_stored && self.eat("METADATA") {
                let key =
                    self.eat("FROM").then(|| self.0.parse_literal_string()).transpose().syntax()?;
                column.value =
                    ColumnValue::Metadata(key.unwrap_or_else(|| column.name.text.clone()));
            } else if !(self.eat("NULL")
                || (!is_stored && (self.eat("STORED") || self.eat("VIRTUAL"))))
            {
                return Ok(column);
            }
        }
    }

    /// An expression in parentheses ends with them, so that a `NOT NULL` after it isn't its test.
    fn generated(&mut self) -> Result<SqlExpr> {
        if !self.0.consume_token(&Token::LParen) {
            return self.expr();
        }
        let expr = self.expr()?;
        self.0.expect_token(&Token::RParen).syntax()?;
        Ok(expr)
    }

    fn expr(&mut self) -> Result<SqlExpr> {
        let expr = self.0.parse_expr().syntax()?;
        self.check_tree(&expr)?;
        Ok(expr)
    }

    fn eat_key(&mut self, table: &CreateTable) -> Result<bool> {
        let is_key = self.0.parse_keywords(&[Keyword::PRIMARY, Keyword::KEY]);
        if is_key && !table.key.is_empty() {
            return Err(Error::invalid("a table has one PRIMARY KEY at most")
                .with_help("write a key of several columns as `PRIMARY KEY (a, b)`")
                .at(self.last_span()));
        }
        Ok(is_key)
    }

    /// Flink requires these words, and they are true here too: a repeated key is no error.
    fn eat_not_enforced(&mut self) {
        let _ = self.0.parse_keywords(&[Keyword::NOT, Keyword::ENFORCED]);
    }

    pub(super) fn partition(&mut self) -> Result<PartitionDef> {
        let first = self.word()?;
        if !self.at_list() {
            return Ok(PartitionDef { transform: "identity".into(), column: first, width: None });
        }
        let (mut columns, mut widths) = (Vec::new(), Vec::new());
        self.list(|grammar| {
            match grammar.0.peek_token_ref().token {
                Token::Number(..) => widths.push(grammar.0.parse_literal_uint().syntax()?),
                _ => columns.push(grammar.word()?),
            }
            Ok(())
        })?;
        let width = widths.pop().map(u32::try_from).transpose();
        match (columns.pop(), width) {
            (Some(column), Ok(width)) if columns.is_empty() && widths.is_empty() => {
                Ok(PartitionDef { transform: first.text, column, width })
            }
            _ => Err(Error::invalid("expected a partition like `day(ts)` or `bucket(16, id)`")
                .at(first.span)),
        }
    }

    pub fn with(&mut self) -> Result<With> {
        let (mut with, first) = (With::default(), error::span(self.0.peek_token_ref().span));
        self.list(|grammar| {
            let key = grammar.word()?;
            if !grammar.0.consume_token(&Token::Eq) {
                return Err(grammar.expected("`=`"));
            }
            if with.options.insert(key.text.clone(), grammar.value()?).is_some() {
                let message = format!("the option `{}` is given twice", key.text);
                return Err(Error::invalid(message).at(key.span));
            }
            with.keys.push(key);
            Ok(())
        })?;
        with.span = first.zip(self.last_span()).map(|(it, last)| Span { end: last.end, ..it });
        Ok(with)
    }
}
