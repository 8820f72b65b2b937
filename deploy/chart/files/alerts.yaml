# A Prometheus rule file, for jobs with plimsoll in their names. The chart puts its release's
# namespace and job in place of that selector. A rule's threshold is the number that ends its expr,
# which the chart can replace, so summaries do not repeat it.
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
          summary: A pod has not been ready for a long time.
          description: Its log says whether it is loading the model, waiting for its group, or failing.

      # A LeaderWorkerSet recreates a pod under the same name, and its new address starts a new series.
      - alert: PlimsollPodRestarting
        expr: >-
          sum by (namespace, job, pod) (resets(plimsoll_ready{job=~".*plimsoll.*"}[1h])) >= 3
          or sum by (namespace, job, pod) (max_over_time(plimsoll_ready{job=~".*plimsoll.*"}[1h])) > 3
        labels: {severity: warning}
        annotations:
          summary: A pod has stopped serving repeatedly in the last hour.
          description: No traffic should cause that. The last line of its previous log names the rank and the cause.

      - alert: PlimsollRequestsFailing
        expr: >-
          sum by (namespace, job)
          (rate(tgi_request_failure{job=~".*plimsoll.*", err=~"generation|incomplete"}[5m]))
          / sum by (namespace, job) (rate(tgi_request_count{job=~".*plimsoll.*"}[5m])) > 0.01
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests fail in the server.'
          description: Invalid requests and client disconnects are not counted. The log has each failure's cause.

      - alert: PlimsollOverloaded
        expr: >-
          sum by (namespace, job) (rate(tgi_request_failure{job=~".*plimsoll.*", err="overloaded"}[5m]))
          / sum by (namespace, job) (rate(tgi_request_count{job=~".*plimsoll.*"}[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests are rejected with status 429.'
          description: The dashboard shows which callers get them. If it is more than one, add replicas.

      # Requests of low priority wait by design, and the histogram does not tell them apart. So this
      # is quiet while theirs are the only long waits in sight.
      - alert: PlimsollQueueSlow
        expr: >-
          (histogram_quantile(0.95, sum by (namespace, job, le)
          (rate(tgi_request_queue_duration_bucket{job=~".*plimsoll.*"}[5m])))
          unless (max by (namespace, job)
          (max_over_time(plimsoll_oldest_waiting_request_seconds{job=~".*plimsoll.*", priority="low"}[5m])) > 10
          unless max by (namespace, job)
          (max_over_time(plimsoll_oldest_waiting_request_seconds{job=~".*plimsoll.*", priority="normal"}[5m])) > 10
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: 5% of requests wait more than {{ $value | humanizeDuration }} to start.
          description: Add replicas, or add memory if the KV cache is full.

      # Histograms count a wait only when it ends.
      - alert: PlimsollQueueStalled
        expr: >-
          max by (namespace, job, pod)
          (plimsoll_oldest_waiting_request_seconds{job=~".*plimsoll.*", priority="normal"}) > 30
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: A request has been waiting for {{ $value | humanizeDuration }}.
          description: The dashboard shows which callers hold the slots, and which are waiting.

      # A share, since some clients of a busy server always cancel. One or two on a quiet server
      # are not an outage either.
      - alert: PlimsollRequestsAbandoned
        expr: >-
          (sum by (namespace, job)
          (increase(plimsoll_abandoned_requests_total{job=~".*plimsoll.*", priority="normal"}[5m])) >= 3)
          / sum by (namespace, job) (increase(tgi_request_count{job=~".*plimsoll.*"}[5m])) > 0.05
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: Clients are giving up before their first token.
          description: The dashboard shows what they waited for. If it is slots or blocks, add replicas.

      - alert: PlimsollWrongKeys
        expr: >-
          sum by (namespace, job)
          (increase(plimsoll_refused_requests_total{job=~".*plimsoll.*", reason="unauthorized"}[5m])) > 20
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | printf "%.0f" }} requests in 5 minutes had a wrong or missing key.'
          description: A caller still uses a revoked key, or someone is guessing. The log has each request's address.

      - alert: PlimsollKeysFileIgnored
        expr: min by (namespace, job, pod) (plimsoll_api_keys_file_valid{job=~".*plimsoll.*"}) == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: A pod cannot use the keys file, and still accepts the keys that it had before.
          description: Its log says what is wrong. Fix the file now, since a new pod cannot start with it.

      - alert: PlimsollRecomputing
        expr: >-
          sum by (namespace, job) (rate(plimsoll_recomputed_tokens_total{job=~".*plimsoll.*"}[10m]))
          / sum by (namespace, job) (
          rate(plimsoll_prompt_tokens_total{job=~".*plimsoll.*"}[10m])
          + rate(plimsoll_generated_tokens_total{job=~".*plimsoll.*"}[10m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of tokens are recomputed after their requests were preempted.'
          description: Set SWAP_SPACE, or add memory or replicas.

      # Memory use is always near the limit, so headroom is compared with the safety margin.
      - alert: PlimsollMemoryMarginSpent
        expr: >-
          plimsoll_memory_headroom_bytes{job=~".*plimsoll.*"}
          / ignoring (term) plimsoll_memory_bytes{job=~".*plimsoll.*", term="margin"} < 0.25
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Only {{ $value | humanizePercentage }} of the memory margin is left.
          description: Look for another process in the container or on the GPU.
