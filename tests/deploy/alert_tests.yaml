# For `promtool test rules`. Each alert has a job that sets it off and one that comes close.
rule_files: [../../deploy/chart/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: readiness
    interval: 1m
    input_series:
      - {series: 'up{job="loading-plimsoll", pod="a"}', values: 1x40}
      - {series: 'plimsoll_ready{job="loading-plimsoll", pod="a"}', values: 0x15 1x25}
      - {series: 'up{job="dead-plimsoll", pod="b"}', values: 0x40}
      - {series: 'up{job="half-plimsoll", pod="c"}', values: 0x40}
      - {series: 'up{job="half-plimsoll", pod="d"}', values: 1x40}
      - {series: 'plimsoll_ready{job="half-plimsoll", pod="d"}', values: 1x40}
      - {series: 'up{job="other", pod="e"}', values: 0x40}
    promql_expr_test:
      - expr: &firing count by (alertname, job, pod) (ALERTS{alertstate="firing"})
        eval_time: 4m
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="PlimsollUnavailable", job="loading-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollUnavailable", job="dead-plimsoll"}', value: 1}
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - {labels: '{alertname="PlimsollUnavailable", job="dead-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollPodNotReady", job="dead-plimsoll", pod="b"}', value: 1}
          - {labels: '{alertname="PlimsollPodNotReady", job="half-plimsoll", pod="c"}', value: 1}

  - name: no pod at all
    interval: 1m
    input_series:
      - {series: 'up{job="other"}', values: 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{alertname="PlimsollUnavailable"}', value: 1}

  - name: restarts
    interval: 1m
    input_series:
      - {series: 'up{job="plimsoll", pod="a"}', values: 1x20}
      - {series: 'plimsoll_ready{job="plimsoll", pod="a"}', values: 1 0 1 0 1 0 1x10}
      - {series: 'plimsoll_ready{job="plimsoll", pod="b"}', values: 0 1 0 1 0 1 1x10}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlimsollPodRestarting", job="plimsoll", pod="a"}', value: 1}

  - name: a group that is made again and again
    interval: 1m
    input_series:
      - {series: 'up{job="plimsoll", pod="a"}', values: 1x20}
      - {series: 'plimsoll_ready{job="plimsoll", pod="a", instance="1"}', values: 0 1 stale}
      - {series: 'plimsoll_ready{job="plimsoll", pod="a", instance="2"}', values: _x2 0 1 stale}
      - {series: 'plimsoll_ready{job="plimsoll", pod="a", instance="3"}', values: _x4 0 1 stale}
      - {series: 'plimsoll_ready{job="plimsoll", pod="a", instance="4"}', values: _x8 0 1x10}
    promql_expr_test:
      - {expr: *firing, eval_time: 8m, exp_samples: []}
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlimsollPodRestarting", job="plimsoll", pod="a"}', value: 1}

  - name: failures
    interval: 1m
    input_series:
      - &up {series: 'up{job="plimsoll"}', values: 1x30}
      - &ready {series: 'plimsoll_ready{job="plimsoll"}', values: 1x30}
      - {series: 'tgi_request_count{job="broken-plimsoll"}', values: 0+1000x30}
      - {series: 'tgi_request_failure{job="broken-plimsoll", err="generation"}', values: 0+6x30}
      - {series: 'tgi_request_failure{job="broken-plimsoll", err="incomplete"}', values: 0+6x30}
      - {series: 'tgi_request_count{job="full-plimsoll"}', values: 0+1000x30}
      - {series: 'tgi_request_failure{job="full-plimsoll", err="overloaded"}', values: 0+11x30}
      - {series: 'tgi_request_count{job="plimsoll"}', values: 0+1000x30}
      - {series: 'tgi_request_failure{job="plimsoll", err="generation"}', values: 0+9x30}
      - {series: 'tgi_request_failure{job="plimsoll", err="overloaded"}', values: 0+9x30}
      - {series: 'tgi_request_failure{job="plimsoll", err="validation"}', values: 0+400x30}
      - {series: 'tgi_request_failure{job="plimsoll", err="dropped"}', values: 0+400x30}
      - {series: 'tgi_request_count{job="idle-plimsoll"}', values: 0x30}
      - {series: 'tgi_request_failure{job="idle-plimsoll", err="generation"}', values: 0x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 9m
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PlimsollRequestsFailing", job="broken-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollOverloaded", job="full-plimsoll"}', value: 1}

  - name: queue
    interval: 1m
    input_series:
      - *up
      - *ready
      - {series: 'tgi_request_queue_duration_bucket{job="slow-plimsoll", le="10"}', values: 0+94x30}
      - {series: 'tgi_request_queue_duration_bucket{job="slow-plimsoll", le="20"}', values: 0+100x30}
      - {series: 'tgi_request_queue_duration_bucket{job="slow-plimsoll", le="+Inf"}', values: 0+100x30}
      - {series: 'tgi_request_queue_duration_bucket{job="plimsoll", le="10"}', values: 0+96x30}
      - {series: 'tgi_request_queue_duration_bucket{job="plimsoll", le="20"}', values: 0+100x30}
      - {series: 'tgi_request_queue_duration_bucket{job="plimsoll", le="+Inf"}', values: 0+100x30}
      # The same waits as slow-plimsoll's, of low priority only, and of both.
      - {series: 'tgi_request_queue_duration_bucket{job="batch-plimsoll", le="10"}', values: 0+94x30}
      - {series: 'tgi_request_queue_duration_bucket{job="batch-plimsoll", le="20"}', values: 0+100x30}
      - {series: 'tgi_request_queue_duration_bucket{job="batch-plimsoll", le="+Inf"}', values: 0+100x30}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="batch-plimsoll", priority="low"}', values: 15x30}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="batch-plimsoll", priority="normal"}', values: 2x30}
      - {series: 'tgi_request_queue_duration_bucket{job="mixed-plimsoll", le="10"}', values: 0+94x30}
      - {series: 'tgi_request_queue_duration_bucket{job="mixed-plimsoll", le="20"}', values: 0+100x30}
      - {series: 'tgi_request_queue_duration_bucket{job="mixed-plimsoll", le="+Inf"}', values: 0+100x30}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="mixed-plimsoll", priority="low"}', values: 15x30}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="mixed-plimsoll", priority="normal"}', values: 12x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - {labels: '{alertname="PlimsollQueueSlow", job="slow-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollQueueSlow", job="mixed-plimsoll"}', value: 1}

  - name: the oldest waiting request
    interval: 1m
    input_series:
      - *up
      - *ready
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="plimsoll", pod="stuck", priority="normal"}', values: 0+60x10}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="plimsoll", pod="busy", priority="normal"}', values: 29x10}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="plimsoll", pod="busy", priority="low"}', values: 0+60x10}
      - {series: 'plimsoll_oldest_waiting_request_seconds{job="plimsoll", pod="once", priority="normal"}', values: 0 0 50 0x7}
    promql_expr_test:
      - {expr: *firing, eval_time: 1m, exp_samples: []}
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - {labels: '{alertname="PlimsollQueueStalled", job="plimsoll", pod="stuck"}', value: 1}
    alert_rule_test:
      - alertname: PlimsollQueueStalled
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, job: plimsoll, pod: stuck}
            exp_annotations:
              summary: A request has been waiting for 3m 0s.
              description: The dashboard shows which callers hold the slots, and which are waiting.

  - name: abandoned waits
    interval: 1m
    input_series:
      - *up
      - *ready
      # Five clients time out together, and nothing succeeds.
      - {series: 'tgi_request_count{job="out-plimsoll"}', values: 0x8 5x20}
      - {series: 'plimsoll_abandoned_requests_total{job="out-plimsoll", priority="normal"}', values: 0x9 5x20}
      # They had waited for so long that no arrival is left in the window.
      - {series: 'tgi_request_count{job="patient-plimsoll"}', values: 5x30}
      - {series: 'plimsoll_abandoned_requests_total{job="patient-plimsoll", priority="normal"}', values: 0x9 5x20}
      - {series: 'tgi_request_count{job="busy-plimsoll"}', values: 0+1000x30}
      - {series: 'plimsoll_abandoned_requests_total{job="busy-plimsoll", priority="normal"}', values: 0+49x30}
      - {series: 'plimsoll_abandoned_requests_total{job="busy-plimsoll", priority="low"}', values: 0+500x30}
      - {series: 'tgi_request_count{job="quiet-plimsoll"}', values: 0x8 2x20}
      - {series: 'plimsoll_abandoned_requests_total{job="quiet-plimsoll", priority="normal"}', values: 0x9 2x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - {labels: '{alertname="PlimsollRequestsAbandoned", job="out-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollRequestsAbandoned", job="patient-plimsoll"}', value: 1}
      - {expr: *firing, eval_time: 16m, exp_samples: []}

  - name: keys
    interval: 1m
    input_series:
      - *up
      - *ready
      - {series: 'plimsoll_refused_requests_total{job="burst-plimsoll", reason="unauthorized"}', values: 0x7 30x10}
      - {series: 'plimsoll_refused_requests_total{job="spread-plimsoll", pod="a", reason="unauthorized"}', values: 0+3x20}
      - {series: 'plimsoll_refused_requests_total{job="spread-plimsoll", pod="b", reason="unauthorized"}', values: 0+3x20}
      - {series: 'plimsoll_refused_requests_total{job="plimsoll", reason="unauthorized"}', values: 0+3x20}
      - {series: 'plimsoll_refused_requests_total{job="plimsoll", reason="not_found"}', values: 0+100x20}
      - {series: 'plimsoll_api_keys_file_valid{job="plimsoll", pod="broken"}', values: 1x4 0x15}
      - {series: 'plimsoll_api_keys_file_valid{job="plimsoll", pod="mended"}', values: 1x8 0 0 1x9}
      - {series: 'plimsoll_api_keys_file_valid{job="plimsoll", pod="good"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 10m
        exp_samples:
          - {labels: '{alertname="PlimsollWrongKeys", job="burst-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollWrongKeys", job="spread-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollKeysFileIgnored", job="plimsoll", pod="broken"}', value: 1}

  - name: memory
    interval: 1m
    input_series:
      - *up
      - *ready
      - {series: 'plimsoll_prompt_tokens_total{job="tight-plimsoll"}', values: 0+50x30}
      - {series: 'plimsoll_generated_tokens_total{job="tight-plimsoll"}', values: 0+50x30}
      - {series: 'plimsoll_recomputed_tokens_total{job="tight-plimsoll"}', values: 0+21x30}
      - {series: 'plimsoll_memory_bytes{job="tight-plimsoll", term="margin"}', values: 100x30}
      - {series: 'plimsoll_memory_headroom_bytes{job="tight-plimsoll"}', values: 24x30}
      - {series: 'plimsoll_prompt_tokens_total{job="plimsoll"}', values: 0+50x30}
      - {series: 'plimsoll_generated_tokens_total{job="plimsoll"}', values: 0+50x30}
      - {series: 'plimsoll_recomputed_tokens_total{job="plimsoll"}', values: 0+19x30}
      - {series: 'plimsoll_memory_bytes{job="plimsoll", term="margin"}', values: 100x30}
      - {series: 'plimsoll_memory_bytes{job="plimsoll", term="weights"}', values: 9000x30}
      - {series: 'plimsoll_memory_headroom_bytes{job="plimsoll"}', values: 26x30}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="PlimsollRecomputing", job="tight-plimsoll"}', value: 1}
          - {labels: '{alertname="PlimsollMemoryMarginSpent", job="tight-plimsoll"}', value: 1}
