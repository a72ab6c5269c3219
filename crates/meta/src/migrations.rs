//! The tables, in the SQL that SQLite and Postgres share.
//!
//! A release that finds later migrations in Postgres goes on only if their rows in `migrations` have `is_additive` set. So one that
//! is to share a cluster with the release before it must add that column, only add to the tables, and look at the members'
//! versions before it migrates.

/// Stands for a column that numbers its rows, which the two spell differently.
pub const SERIAL: &str = "<serial>";

/// The tables that move with a single node into a cluster.
pub const OF_A_NODE: [&str; 17] = [
    "data_keys",
    "secrets",
    "definitions",
    "pipelines",
    "mirrored_tables",
    "deployments",
    "versions",
    "savepoints",
    "replays",
    "jobs",
    "job_runs",
    "maintenance_runs",
    "access",
    "audit",
    "lineage",
    "action_owners",
    "action_calls",
];

/// Each brings the database from the version that is its index to the next.
pub const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE definitions (
        position <serial>,
        kind TEXT NOT NULL,
        name TEXT NOT NULL,
        sql TEXT NOT NULL,
        UNIQUE (kind, name)
    );
    CREATE TABLE pipelines (
        name TEXT PRIMARY KEY,
        run TEXT NOT NULL,
        script TEXT NOT NULL,
        working_dir TEXT NOT NULL,
        checkpoint_url TEXT NOT NULL,
        state TEXT NOT NULL,
        error TEXT,
        started_at BIGINT NOT NULL,
        ended_at BIGINT
    );",
    "
    CREATE TABLE mirrored_tables (
        pipeline TEXT NOT NULL,
        mirror TEXT NOT NULL,
        name TEXT NOT NULL,
        is_paused BIGINT NOT NULL DEFAULT 0,
        copies_asked BIGINT NOT NULL DEFAULT 0,
        verdict TEXT,
        verified_at BIGINT,
        verified_copies BIGINT,
        PRIMARY KEY (pipeline, mirror, name)
    );",
    "
    CREATE TABLE secrets (name TEXT PRIMARY KEY, sealed TEXT NOT NULL, changed_at BIGINT NOT NULL);
    CREATE TABLE flags (name TEXT PRIMARY KEY, is_on BOOLEAN NOT NULL);
    CREATE TABLE deployments (
        name TEXT PRIMARY KEY,
        version BIGINT NOT NULL,
        parallelism BIGINT,
        state TEXT NOT NULL,
        error TEXT,
        beginning TEXT
    );
    CREATE TABLE versions (
        pipeline TEXT NOT NULL,
        version BIGINT NOT NULL,
        previous BIGINT,
        sql TEXT NOT NULL,
        uses TEXT NOT NULL,
        deployed_at BIGINT NOT NULL,
        deployed_by TEXT NOT NULL,
        PRIMARY KEY (pipeline, version)
    );
    CREATE TABLE savepoints (
        pipeline TEXT NOT NULL,
        id TEXT NOT NULL,
        name TEXT,
        version BIGINT NOT NULL,
        life TEXT NOT NULL,
        tables TEXT NOT NULL,
        is_complete BOOLEAN NOT NULL,
        created_at BIGINT NOT NULL,
        PRIMARY KEY (pipeline, id)
    );
    CREATE TABLE replays (
        pipeline TEXT NOT NULL,
        id TEXT NOT NULL,
        lives TEXT NOT NULL,
        records TEXT NOT NULL,
        created_at BIGINT NOT NULL,
        PRIMARY KEY (pipeline, id)
    );
    CREATE TABLE jobs (
        name TEXT PRIMARY KEY,
        sql TEXT NOT NULL,
        schedule TEXT,
        zone TEXT,
        is_paused BOOLEAN NOT NULL,
        owner TEXT NOT NULL,
        scheduled_until BIGINT NOT NULL
    );
    CREATE TABLE job_runs (
        job TEXT NOT NULL,
        run BIGINT NOT NULL,
        is_scheduled BOOLEAN NOT NULL,
        state TEXT NOT NULL,
        error TEXT,
        started_at BIGINT NOT NULL,
        ended_at BIGINT,
        rows_written BIGINT NOT NULL,
        result_rows BIGINT,
        PRIMARY KEY (job, run)
    );",
    "
    CREATE TABLE maintenance_runs (
        table_name TEXT NOT NULL,
        started_at BIGINT NOT NULL,
        action TEXT NOT NULL,
        is_automatic BOOLEAN NOT NULL,
        ended_at BIGINT NOT NULL,
        error TEXT,
        state_before TEXT NOT NULL,
        state_after TEXT NOT NULL,
        files_deleted BIGINT NOT NULL,
        PRIMARY KEY (table_name, started_at, action)
    );",
    "
    ALTER TABLE versions ADD COLUMN owner TEXT;
    CREATE TABLE access (kind TEXT NOT NULL, name TEXT NOT NULL, body TEXT NOT NULL, PRIMARY KEY (kind, name));
    CREATE TABLE audit (
        sequence BIGINT PRIMARY KEY,
        at BIGINT NOT NULL,
        user_name TEXT NOT NULL,
        door TEXT NOT NULL,
        kind TEXT NOT NULL,
        detail TEXT NOT NULL,
        rights TEXT NOT NULL,
        outcome TEXT NOT NULL,
        error TEXT,
        previous TEXT NOT NULL,
        hash TEXT NOT NULL
    );",
    "
    CREATE TABLE data_keys (id TEXT PRIMARY KEY, sealed TEXT NOT NULL, created_at BIGINT NOT NULL, retired_at BIGINT);
    CREATE TABLE lineage (
        pipeline TEXT NOT NULL,
        digest TEXT NOT NULL,
        target TEXT NOT NULL,
        edges TEXT NOT NULL,
        verb TEXT,
        user_name TEXT NOT NULL,
        seen_at BIGINT NOT NULL,
        PRIMARY KEY (pipeline, digest)
    );",
    "
    CREATE TABLE members (
        id TEXT PRIMARY KEY,
        name TEXT NOT NULL,
        role TEXT NOT NULL,
        address TEXT NOT NULL,
        token TEXT NOT NULL,
        version TEXT NOT NULL,
        doors TEXT NOT NULL,
        shares TEXT NOT NULL,
        slots BIGINT NOT NULL,
        placement TEXT,
        is_draining BOOLEAN NOT NULL,
        started_at BIGINT NOT NULL,
        beat_at BIGINT NOT NULL
    );
    CREATE TABLE leases (name TEXT PRIMARY KEY, holder TEXT NOT NULL, term BIGINT NOT NULL);
    CREATE TABLE placements (
        pipeline TEXT PRIMARY KEY,
        id TEXT NOT NULL,
        version BIGINT NOT NULL,
        parallelism BIGINT NOT NULL,
        threads BIGINT NOT NULL,
        hosts TEXT NOT NULL
    );",
    "
    CREATE TABLE action_owners (action TEXT NOT NULL, digest TEXT NOT NULL, owner TEXT, PRIMARY KEY (action, digest));
    CREATE TABLE action_calls (
        slot TEXT PRIMARY KEY,
        id TEXT NOT NULL UNIQUE,
        action TEXT NOT NULL,
        digest TEXT NOT NULL,
        user_name TEXT NOT NULL,
        state TEXT NOT NULL,
        detail TEXT NOT NULL,
        error TEXT,
        attempts BIGINT NOT NULL,
        decided_by TEXT,
        requested_at BIGINT NOT NULL,
        changed_at BIGINT NOT NULL
    );
    CREATE INDEX action_calls_by_time ON action_calls (changed_at);
    CREATE INDEX action_calls_by_state ON action_calls (state);",
];
