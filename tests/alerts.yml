# For `promtool test rules`. The pipeline `bad` sets off each alert about pipelines, and `good` none.
rule_files: [../deploy/prometheus/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'freshet_pipeline_state{pipeline="bad",state="failed"}', values: 1+0x30 }
      - { series: 'freshet_pipeline_state{pipeline="good",state="failed"}', values: 0+0x30 }
      - { series: 'freshet_pipeline_restarts_total{pipeline="bad"}', values: 0+1x30 }
      - { series: 'freshet_pipeline_restarts_total{pipeline="good"}', values: 0+0x5 3+0x25 }
      - { series: 'freshet_pipeline_lag_seconds{pipeline="bad"}', values: 0+60x30 }
      - { series: 'freshet_pipeline_lag_seconds{pipeline="good"}', values: 900-30x30 }
      - { series: 'freshet_checkpoint_running_seconds{pipeline="bad"}', values: 0+60x30 }
      - { series: 'freshet_source_retained_wal_bytes{pipeline="bad"}', values: 0+1000000000x30 }
      - { series: 'freshet_source_retained_wal_bytes{pipeline="good"}', values: 1000000000+0x30 }
      - { series: 'freshet_pipeline_rows_read_total{pipeline="bad"}', values: 0+1000x30 }
      - { series: 'freshet_pipeline_rows_rejected_total{pipeline="bad"}', values: 0+20x30 }
      - { series: 'freshet_pipeline_rows_read_total{pipeline="good"}', values: 0+1000x30 }
      - { series: 'freshet_pipeline_rows_rejected_total{pipeline="good"}', values: 0+5x30 }
    promql_expr_test:
      - expr: count by (alertname, pipeline) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - { labels: '{alertname="FreshetPipelineFailed",pipeline="bad"}', value: 1 }
          - { labels: '{alertname="FreshetPipelineRestarting",pipeline="bad"}', value: 1 }
          - { labels: '{alertname="FreshetPipelineLagging",pipeline="bad"}', value: 1 }
          - { labels: '{alertname="FreshetCheckpointSlow",pipeline="bad"}', value: 1 }
          - { labels: '{alertname="FreshetWalRetained",pipeline="bad"}', value: 1 }
          - { labels: '{alertname="FreshetRejects",pipeline="bad"}', value: 1 }
