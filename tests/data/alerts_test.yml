# For `promtool test rules`. Model "a" is unwell throughout; model "b" has one brief episode.
rule_files:
  - ../../conf/monitoring/alerts.yml

tests:
  - interval: 1m
    input_series:
      - {series: 'ainode_inference_requests_total{model="a",outcome="ok"}', values: 0+100x30}
      - {series: 'ainode_inference_requests_total{model="a",outcome="rejected"}', values: 0+5x30}
      - {series: 'ainode_inference_deadline_misses_total{model="a"}', values: 0+50x30}
      - {series: 'ainode_inference_pool_restarts_total{model="a",device="cpu"}', values: 0+1x30}
      - {series: 'ainode_inference_requests_total{model="b",outcome="ok"}', values: 0+100x30}
      - {series: 'ainode_inference_requests_total{model="b",outcome="rejected"}', values: 0x16 90x14}
      - {series: 'ainode_inference_deadline_misses_total{model="b"}', values: 0x16 90x14}
      - {series: 'ainode_inference_pool_restarts_total{model="b",device="cpu"}', values: 0x16 1x14}
    alert_rule_test:
      - eval_time: 20m
        alertname: AINodeRefusingRequests
        exp_alerts:
          - exp_labels: {model: a, severity: warning}
            exp_annotations:
              summary: More than 1% of the requests for a are refused as overloaded.
      - eval_time: 20m
        alertname: AINodeMissingDeadlines
        exp_alerts:
          - exp_labels: {model: a, severity: warning}
            exp_annotations:
              summary: More than 10% of the requests for a start after their deadline.
      - eval_time: 20m
        alertname: AINodePoolRestarting
        exp_alerts:
          - exp_labels: {model: a, device: cpu, severity: critical}
            exp_annotations:
              summary: The pool of a on cpu keeps restarting.
