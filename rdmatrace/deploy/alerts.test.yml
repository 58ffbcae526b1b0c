rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: a finding alerts until a quarter of an hour after it was last seen
    interval: 1m
    input_series:
      - { series: 'rdmatrace_finding_age_seconds{instance="n1",id="peer-lost",severity="error",device="mlx5_0"}', values: "5+60x30" }
      - { series: 'rdmatrace_finding_age_seconds{instance="n1",id="congestion",severity="warning",device="mlx5_1"}', values: "5+60x30" }
      - { series: 'rdmatrace_finding_age_seconds{instance="n1",id="not-visible",severity="info",device="mlx5_0"}', values: "5+60x30" }
    alert_rule_test:
      - eval_time: 1m
        alertname: RdmaWorkFailed
        exp_alerts:
          - exp_labels: { instance: n1, id: peer-lost, severity: critical, device: mlx5_0 }
            exp_annotations: { summary: "peer-lost on n1 mlx5_0; /report.json there has the cause" }
      - eval_time: 1m
        alertname: RdmaWorkAtRisk
        exp_alerts:
          - exp_labels: { instance: n1, id: congestion, severity: warning, device: mlx5_1 }
            exp_annotations: { summary: "congestion on n1 mlx5_1; /report.json there has the cause" }
      - { eval_time: 16m, alertname: RdmaWorkFailed }
      - { eval_time: 16m, alertname: RdmaWorkAtRisk }

  - name: a port that goes down alerts, and one without a cable does not
    interval: 1m
    input_series:
      - { series: 'rdmatrace_port_active{instance="n1",device="mlx5_0",port="1"}', values: "1+0x4 0+0x10" }
      - { series: 'rdmatrace_port_active{instance="n1",device="mlx5_1",port="1"}', values: "0+0x15" }
    alert_rule_test:
      - { eval_time: 4m, alertname: RdmaPortDown }
      - eval_time: 7m
        alertname: RdmaPortDown
        exp_alerts:
          - exp_labels: { instance: n1, device: mlx5_0, port: "1", severity: critical }
            exp_annotations: { summary: "mlx5_0 port 1 on n1 is no longer active" }

  - name: errors alert while they rise or cannot, and traffic does not
    interval: 1m
    input_series:
      - { series: 'rdmatrace_port_events_total{instance="n1",device="mlx5_0",port="1",file="symbol_error",concern="link_error"}', values: "0+0x4 3+0x30" }
      - { series: 'rdmatrace_port_events_total{instance="n1",device="mlx5_0",port="1",file="port_xmit_data",concern="traffic"}', values: "0+1000x35" }
      - { series: 'rdmatrace_port_saturated{instance="n1",device="mlx5_1",port="1",file="link_downed",concern="link_down"}', values: "1+0x35" }
    alert_rule_test:
      - eval_time: 6m
        alertname: RdmaLinkErrors
        exp_alerts:
          - exp_labels: { instance: n1, device: mlx5_0, port: "1", file: symbol_error, concern: link_error, severity: warning }
            exp_annotations: { summary: "symbol_error is rising on n1 mlx5_0 port 1" }
      - { eval_time: 30m, alertname: RdmaLinkErrors }
      - eval_time: 6m
        alertname: RdmaCounterSaturated
        exp_alerts:
          - exp_labels: { instance: n1, device: mlx5_1, port: "1", file: link_downed, concern: link_down, severity: info }
            exp_annotations: { summary: "link_downed on n1 mlx5_1 is at its limit, and hides new errors" }

  - name: a service that stops or hangs alerts, and a job's tracer that ends does not
    interval: 1m
    input_series:
      - { series: 'up{job="rdma",instance="dead"}', values: "1+0x2 0+0x20" }
      - { series: 'rdmatrace_info{job="rdma",instance="dead",engine="passive"}', values: "1+0x2 stale" }
      - { series: 'up{job="rdma",instance="done"}', values: "1+0x2 0+0x20" }
      - { series: 'rdmatrace_info{job="rdma",instance="done",engine="probe"}', values: "1+0x2 stale" }
      - { series: 'rdmatrace_sampled_seconds_total{job="rdma",instance="hung"}', values: "60+0x22" }
      - { series: 'rdmatrace_sampled_seconds_total{job="rdma",instance="well"}', values: "0+60x22" }
    alert_rule_test:
      - eval_time: 15m
        alertname: RdmatraceNotSampling
        exp_alerts:
          - exp_labels: { job: rdma, instance: dead, severity: warning }
            exp_annotations: { summary: "rdmatrace on dead gives no new samples" }
          - exp_labels: { job: rdma, instance: hung, severity: warning }
            exp_annotations: { summary: "rdmatrace on hung gives no new samples" }
