# Alert rules for Freshet. Name this file under `rule_files`, and scrape the admin port as the job
# `freshet`. The thresholds are starting points.
groups:
  - name: freshet
    rules:
      - alert: FreshetDown
        expr: up{job="freshet"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} doesn't answer"

      - alert: FreshetPipelineFailed
        expr: freshet_pipeline_state{state="failed"} == 1
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.pipeline }} has spent its restarts"

      # An outage spends no restarts, so a pipeline that waits one out never fails.
      - alert: FreshetPipelineRestarting
        expr: increase(freshet_pipeline_restarts_total[15m]) > 0
        for: 20m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} keeps restarting"

      - alert: FreshetPipelineLagging
        expr: freshet_pipeline_lag_seconds > 300
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} is more than five minutes behind"

      - alert: FreshetCheckpointSlow
        expr: freshet_checkpoint_running_seconds > 300
        labels: { severity: warning }
        annotations:
          summary: "A checkpoint of {{ $labels.pipeline }} has taken more than five minutes"

      - alert: FreshetWalRetained
        expr: freshet_source_retained_wal_bytes > 10 * 1024 ^ 3
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.source }} keeps more than 10 GiB of WAL for {{ $labels.pipeline }}"

      - alert: FreshetRejects
        expr: >
          rate(freshet_pipeline_rows_rejected_total[10m])
          / rate(freshet_pipeline_rows_read_total[10m]) > 0.01
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.pipeline }} rejects more than 1% of its records"

      - alert: FreshetJobFailed
        expr: freshet_job_failed == 1
        labels: { severity: warning }
        annotations:
          summary: "The last run of the job {{ $labels.name }} failed"

      - alert: FreshetTableNeedsMaintenance
        expr: freshet_table_needs_maintenance == 1 or freshet_table_maintenance_failed == 1
        for: 6h
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.table }} is out of shape; system.table_health says why"

      - alert: FreshetStreamsUnwritable
        expr: freshet_streams_writable == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "Streams take no writes; the server's log says why"

      - alert: FreshetViewStale
        expr: freshet_view_stale == 1 or freshet_view_failing == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The view {{ $labels.view }} is stale or failing; system.views says why"
