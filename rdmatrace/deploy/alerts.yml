# Alert rules for `rdmatrace serve`. Test them with: promtool test rules alerts.test.yml
groups:
  - name: rdmatrace
    rules:
      - alert: RdmaWorkFailed
        expr: rdmatrace_finding_age_seconds{severity="error"} < 900
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.id }} on {{ $labels.instance }} {{ $labels.device }}; /report.json there has the cause"
      - alert: RdmaWorkAtRisk
        expr: rdmatrace_finding_age_seconds{severity="warning"} < 900
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.id }} on {{ $labels.instance }} {{ $labels.device }}; /report.json there has the cause"
      # A port that has no cable was never active, and raises nothing.
      - alert: RdmaPortDown
        expr: rdmatrace_port_active == 0 and max_over_time(rdmatrace_port_active[1d]) == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.device }} port {{ $labels.port }} on {{ $labels.instance }} is no longer active"
      - alert: RdmaLinkErrors
        expr: increase(rdmatrace_port_events_total{concern=~"link_error|link_down"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.file }} is rising on {{ $labels.instance }} {{ $labels.device }} port {{ $labels.port }}"
      - alert: RdmaCounterSaturated
        expr: rdmatrace_port_saturated{concern=~"link_error|link_down"} == 1
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} {{ $labels.device }} is at its limit, and hides new errors"
      - alert: RdmatraceNotSampling
        expr: (up == 0 and on (job, instance) last_over_time(rdmatrace_info{engine="passive"}[1h])) or rate(rdmatrace_sampled_seconds_total[5m]) == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "rdmatrace on {{ $labels.instance }} gives no new samples"
