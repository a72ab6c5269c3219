//! The OpenAPI 3.1 document, from the routes.

use arrow::datatypes::{DataType, Field, Schema};
use freshet_control::answers::DESCRIPTION;
use freshet_core::options::schema_of;
use serde_json::{Map, Value, json};

use super::route::{Gives, Route};
use super::{JSON, PREFIX, Problem, problem};

const PROBLEMS: [(u16, &str); 11] = [
    (400, "The request or its SQL is wrong"),
    (401, "The key is missing or wrong"),
    (403, "It is denied"),
    (404, "Nothing has this name"),
    (408, "It took too long"),
    (409, "It conflicts with the object's state, or was cancelled"),
    (413, "The body is too large"),
    (415, "The body has an unknown encoding"),
    (422, "It failed while it ran"),
    (429, "Too many are asking; see `Retry-After`"),
    (503, "The server or a system behind it is unavailable for now; see `Retry-After`"),
];

pub fn document(routes: &[Route], url: Option<String>) -> Value {
    let mut paths = json!({});
    for route in routes {
        paths[format!("{PREFIX}{}", route.path)][route.method.as_str().to_lowercase()] =
            operation(route);
    }
    let problem =
        json!({problem::MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}});
    let responses = PROBLEMS.map(|(status, meaning)| {
        (status.to_string(), json!({"description": meaning, "content": problem}))
    });
    json!({
        "openapi": "3.1.0",
        "info": {"title": "Freshet", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": url.unwrap_or("/".into())}],
        "security": [{"bearer": []}, {}],
        "paths": paths,
        "components": {
            "schemas": {"Problem": bare(schema_of::<Problem>())},
            "responses": Map::from_iter(responses),
            "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
        },
    })
}

pub fn bare(mut schema: schemars::Schema) -> Value {
    schema.remove("$schema");
    schema.remove("title");
    schema.into()
}

fn operation(route: &Route) -> Value {
    let words = || route.path.split('/').filter(|it| !it.is_empty());
    let names = words().filter_map(|it| it.strip_prefix('{')?.strip_suffix('}'));
    let in_path = |name| json!({"name": name, "in": "path", "required": true, "schema": {"type": "string", "minLength": 1}});
    let in_header = |(name, meaning): &(&str, &str)| json!({"name": name, "in": "header", "description": meaning, "schema": {"type": "string"}});
    let mut parameters =
        Vec::from_iter(names.map(in_path).chain(route.headers.iter().map(in_header)));
    let media_type = if let Gives::Other(media_type, _) = route.gives { media_type } else { JSON };
    let mut responses = Map::new();
    responses.insert(
        route.status.as_str().into(),
        json!({"description": "Done", "content": {media_type: {"schema": answer(&route.gives)}}}),
    );
    responses.extend(PROBLEMS.map(|(status, _)| {
        (status.to_string(), json!({"$ref": format!("#/components/responses/{status}")}))
    }));
    let id = [route.method.as_str()]
        .into_iter()
        .chain(words())
        .map(|it| it.replace(['{', '}'], "").to_lowercase());
    let mut operation = json!({"operationId": Vec::from_iter(id).join("_"), "summary": route.summary, "responses": responses});
    for (media_type, body) in &route.bodies {
        operation["requestBody"]["required"] = body.get("required").is_some().into();
        operation["requestBody"]["content"][media_type] = json!({"schema": bare(body.clone())});
    }
    if let Some(input) = route.query.clone().map(bare) {
        for (name, schema) in input["properties"].as_object().into_iter().flatten() {
            // A query has no null.
            let mut schema = schema.clone();
            schema["type"] = schema["type"].get(0).unwrap_or(&schema["type"]).clone();
            parameters.push(json!({"name": name, "in": "query", "schema": schema}));
        }
    }
    operation["parameters"] = parameters.into();
    operation
}

pub fn object(properties: Value) -> Value {
    let required = Vec::from_iter(properties.as_object().into_iter().flat_map(Map::keys));
    json!({"type": "object", "required": required, "properties": properties})
}

pub fn answer(gives: &Gives) -> Value {
    let (list, text) =
        (|items| json!({"type": "array", "items": items}), json!({"type": "string"}));
    let mut schema = match gives {
        Gives::Table => object(json!({
            "columns": list(object(json!({"name": text, "type": text}))),
            "rows": list(json!({"type": "object"})),
        })),
        Gives::One(columns) => row(columns),
        Gives::Many(key, columns) => object(json!({*key: list(row(columns))})),
        Gives::Nothing => object(json!({})),
        Gives::Other(_, schema) => return schema.clone(),
    };
    schema["properties"]["notices"] = json!({"type": "array", "items": text, "description": "What there is to know, if anything."});
    schema
}

pub fn row(columns: &Schema) -> Value {
    object(columns.fields().iter().map(|it| (it.name().clone(), column(it))).collect())
}

fn column(field: &Field) -> Value {
    let own = match field.data_type() {
        DataType::Boolean => "boolean",
        number if number.is_integer() => "integer",
        number if number.is_numeric() => "number",
        _ => "string",
    };
    let mut schema =
        json!({"type": if field.is_nullable() { json!([own, "null"]) } else { json!(own) }});
    if field.data_type().is_temporal() {
        schema["format"] = "date-time".into();
    }
    if let Some(meaning) = field.metadata().get(DESCRIPTION).filter(|it| !it.is_empty()) {
        schema["description"] = meaning.as_str().into();
    }
    schema
}
