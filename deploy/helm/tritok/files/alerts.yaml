# Rules for a Prometheus job named tritok that scrapes each gateway. The chart puts its own job in that one's place.
groups:
  - name: tritok
    rules:
      - alert: TritokDown
        expr: absent(tritok_engine_up{job="tritok"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica has an engine that answers.
      - alert: TritokReplicaDown
        expr: up{job="tritok"} == 0 or tritok_engine_up{job="tritok"} == 0
        # A pod may take this long to load.
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has not served for half an hour."
      # A pod is down while it loads, so its first start is one change, and each restart is two more.
      - alert: TritokRestarts
        expr: changes(up{job="tritok"}[30m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} stopped and came back. Its previous log has the cause."
      - alert: TritokErrors
        expr: >-
          sum by (job) (rate(tritok_requests_total{job="tritok",status=~"5.."}[5m]))
          / sum by (job) (rate(tritok_requests_total{job="tritok"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail."
      - alert: TritokBusy
        expr: sum by (job) (rate(tritok_refusals_total{job="tritok",cause="busy"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Requests are refused at --max-requests. Add replicas.
      - alert: TritokSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
          sum by (job, le) (rate(tritok_time_to_first_token_seconds_bucket{job="tritok",stream="true"}[5m]))) > 5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One stream in twenty waits {{ $value | humanizeDuration }} or more for its first token.
      - alert: TritokQueue
        expr: tritok_engine_requests{job="tritok",state="waiting"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has had a queue for 15 minutes. Add replicas."
      - alert: TritokCacheFull
        expr: tritok_engine_kv_cache_use{job="tritok"} > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The KV cache of {{ $labels.instance }} has been full for 15 minutes."
