//! What to write here for what is usual in Flink's SQL, where it is DataFusion that refuses it.

pub(crate) const STRUCT: &str = "write it like `STRUCT<a INT, b VARCHAR>`";

/// How a message of DataFusion's begins, in lower case, and its help.
const HINTS: [(&str, &str); 6] = [
    ("invalid function 'proctime'", "write `now()`"),
    ("invalid function 'json_value'", "write `json_get_str(text, 'a', 'b')`, or `text ->> 'a'`"),
    ("invalid function 'listagg'", "write `string_agg(text, ',')`"),
    ("invalid function 'timestampdiff'", "`to_unixtime(b) - to_unixtime(a)` gives the seconds"),
    ("floor with datetime", "write it like `date_trunc('hour', ts)`"),
    ("unsupported sql type row(", STRUCT),
];

/// Our help for what DataFusion has said, if there is one.
pub(crate) fn hint_for(message: &str) -> Option<&'static str> {
    let message = message.to_lowercase();
    HINTS.into_iter().find(|it| message.starts_with(it.0)).map(|it| it.1)
}
