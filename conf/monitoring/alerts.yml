groups:
  - name: ainode
    rules:
      - alert: AINodeRefusingRequests
        expr: >
          sum by (cluster, nodeId, model) (rate(ainode_inference_requests_total{outcome="rejected"}[5m]))
          / sum by (cluster, nodeId, model) (rate(ainode_inference_requests_total[5m])) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "More than 1% of the requests for {{ $labels.model }} are refused as overloaded."

      - alert: AINodeMissingDeadlines
        expr: >
          sum by (cluster, nodeId, model) (rate(ainode_inference_deadline_misses_total[5m]))
          / sum by (cluster, nodeId, model) (rate(ainode_inference_requests_total[5m])) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "More than 10% of the requests for {{ $labels.model }} start after their deadline."

      - alert: AINodePoolRestarting
        expr: increase(ainode_inference_pool_restarts_total[15m]) > 2.5
        labels:
          severity: critical
        annotations:
          summary: "The pool of {{ $labels.model }} on {{ $labels.device }} keeps restarting."
