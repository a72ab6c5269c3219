use super::*;
use crate::parse::{self, Statement};

fn parsed(sql: &str) -> Command {
    match parse::script(sql).unwrap().remove(0).statement {
        Statement::Command(command) => command,
        other => panic!("{other:?}"),
    }
}

#[test]
fn each_command_displays_as_it_was_parsed() {
    let all = r#"
        CREATE OR REPLACE PIPELINE "a b" WITH (parallelism = 2) RESET KEEP ROWS FROM '1h' AS $$a; b$$
        CREATE PIPELINE IF NOT EXISTS p RESET AS $q$SELECT '$$'$q$
        VALIDATE PIPELINE AS $q$a$$q$
        PREVIEW PIPELINE TARGET 'it''s' LIMIT 5 AS $$a$$
        CREATE JOB j SCHEDULE '0 * * * *' ZONE 'Europe/Berlin' AS $$a$$
        SHOW PIPELINE p | SHOW CREATE PIPELINE p | SHOW VERSIONS OF PIPELINE p | SHOW PIPELINES
        SHOW SAVEPOINTS OF PIPELINE p | SHOW TABLES OF PIPELINE p | SHOW QUERIES | SHOW SECRETS
        SHOW LOGS OF PIPELINE p FROM '1h' TO '5m' LIMIT 3 | SHOW LOGS OF JOB j | SHOW JOBS
        VERIFY PIPELINE p | VERIFY PIPELINE p TABLES ('a', 'b') | ALTER PIPELINE p RECOPY TABLES ('a')
        ALTER PIPELINE p STOP | ALTER PIPELINE p RESCALE 4 | ALTER PIPELINE p RESET FROM '1h'
        ALTER PIPELINE p SAVEPOINT s | ALTER PIPELINE p DROP SAVEPOINT s | ALTER PIPELINE p ROLLBACK
        ALTER PIPELINE p ROLLBACK TO VERSION 2 | ALTER PIPELINE p ROLLBACK TO SAVEPOINT "S"
        ALTER PIPELINE p REPLAY | ALTER PIPELINE p REPLAY $$a$$ | DROP PIPELINE IF EXISTS p FORCE
        SHOW JOB j | SHOW CREATE JOB j | SHOW RUNS OF JOB j | SHOW RESULT OF JOB j RUN 2
        ALTER JOB j RUN | ALTER JOB j PAUSE | DROP JOB j | DROP SECRET IF EXISTS "KEY"
        TEST CONNECTION c | CANCEL QUERY 'id' | ALTER SYSTEM MAINTENANCE ON"#;
    for sql in all.trim().split(['\n', '|']).map(str::trim) {
        assert_eq!(parsed(sql).to_string(), sql);
    }
}

#[test]
fn a_secret_is_not_displayed() {
    assert_eq!(parsed("ALTER SECRET k AS 'hunter2'").to_string(), "ALTER SECRET k AS '********'");
    for broken in ["CREATE SECRET k hunter2", "CREATE SECRET k AS 'a' hunter2"] {
        assert!(!parse::script(broken).unwrap_err().to_string().contains("hunter2"));
    }
}

#[test]
fn an_error_in_a_body_points_into_the_text_around_it() {
    let Command::Validate(body) = parsed("\nVALIDATE PIPELINE AS $x$ SELEC 1 $x$") else {
        panic!()
    };
    let error = body.locate(parse::script(&body.text).unwrap_err());
    assert_eq!(error.span().unwrap().start, (2, 26));
}
