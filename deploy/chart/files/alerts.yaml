# A Prometheus rule file, for jobs with plimsoll in their names. The chart puts its release's
# namespace and job in place of that selector.
groups:
  - name: plimsoll
    rules:
      - alert: PlimsollUnavailable
        expr: >-
          max by (namespace, job)
          (plimsoll_ready{job=~".*plimsoll.*"} or 0 * up{job=~".*plimsoll.*"}) == 0
          or absent(up{job=~".*plimsoll.*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica is ready.
          description: If a pod has exited, the last line of its log gives the root cause.

      - alert: PlimsollPodNotReady
        expr: >-
          max by (namespace, job, pod)
          (plimsoll_ready{job=~".*plimsoll.*"} or 0 * up{job=~".*plimsoll.*"}) == 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: A pod has not been ready for half an hour.
          description: Its log says whether it is loading the model, waiting for its group, or failing.

      # A LeaderWorkerSet recreates a pod under the same name, and its new address starts a new series.
      - alert: PlimsollPodRestarting
        expr: >-
          sum by (namespace, job, pod) (resets(plimsoll_ready{job=~".*plimsoll.*"}[1h])) >= 3
          or sum by (namespace, job, pod) (max_over_time(plimsoll_ready{job=~".*plimsoll.*"}[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: A pod has stopped serving three times in an hour.
          description: No traffic should cause that. The last line of its previous log names the rank and the cause.

      - alert: PlimsollRequestsFailing
        expr: >-
          sum by (namespace, job)
          (rate(tgi_request_failure{job=~".*plimsoll.*", err=~"generation|incomplete"}[5m]))
          / sum by (namespace, job) (rate(tgi_request_count{job=~".*plimsoll.*"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: Over 1% of requests fail in the server.
          description: Invalid requests and client disconnects are not counted. The log has each failure's cause.

      - alert: PlimsollOverloaded
        expr: >-
          sum by (namespace, job) (rate(tgi_request_failure{job=~".*plimsoll.*", err="overloaded"}[5m]))
          / sum by (namespace, job) (rate(tgi_request_count{job=~".*plimsoll.*"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests are rejected with status 429.
          description: Add replicas.

      - alert: PlimsollQueueSlow
        expr: >-
          histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(tgi_request_queue_duration_bucket{job=~".*plimsoll.*"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of requests wait more than 10 seconds to start.
          description: Add replicas, or add memory if the KV cache is full.

      - alert: PlimsollRecomputing
        expr: >-
          sum by (namespace, job) (rate(plimsoll_recomputed_tokens_total{job=~".*plimsoll.*"}[10m]))
          / sum by (namespace, job) (
          rate(plimsoll_prompt_tokens_total{job=~".*plimsoll.*"}[10m])
          + rate(plimsoll_generated_tokens_total{job=~".*plimsoll.*"}[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 20% of tokens are recomputed after their requests were preempted.
          description: Set SWAP_SPACE, or add memory or replicas.

      # Memory use is always near the limit, so headroom is compared with the safety margin.
      - alert: PlimsollMemoryMarginSpent
        expr: >-
          plimsoll_memory_headroom_bytes{job=~".*plimsoll.*"}
          / ignoring (term) plimsoll_memory_bytes{job=~".*plimsoll.*", term="margin"} < 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Less than a quarter of the memory margin is left.
          description: Look for another process in the container or on the GPU.
