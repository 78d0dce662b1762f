groups:
  - name: ainode
    rules:
      # Also while the node waits for its ConfigNode, or is stalled.
      - alert: AINodeDown
        expr: up{job="ainode"} == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "The AINode at {{ $labels.instance }} is not serving."

      # A model that never loaded has no counter until it first fails, which increase() would miss.
      # A counter is new only if its node was scraped before. After a gap it holds a lifetime.
      - record: ainode:requests:increase5m
        expr: >
          sum by (cluster, nodeId, model, outcome) (
            (ainode_inference_requests_total{outcome!="deferred"}
              unless ainode_inference_requests_total offset 5m
              and on (cluster, nodeId) ainode_inference_device_up offset 5m)
            or increase(ainode_inference_requests_total{outcome!="deferred"}[5m]))

      # Soon enough to catch a nightly job that fails within seconds.
      - alert: AINodeFailingRequests
        expr: >
          sum without (outcome) (ainode:requests:increase5m{outcome=~"failed|timeout"})
          / sum without (outcome) (ainode:requests:increase5m) > 0.05
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "More than 5% of the requests for {{ $labels.model }} fail or time out."

      - alert: AINodeRefusingRequests
        expr: >
          sum by (cluster, nodeId, model) (rate(ainode_inference_requests_total{outcome="rejected"}[5m]))
          / sum by (cluster, nodeId, model) (rate(ainode_inference_requests_total{outcome!="deferred"}[5m])) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "More than 1% of the requests for {{ $labels.model }} are refused as overloaded."

      - alert: AINodeMissingDeadlines
        expr: >
          sum by (cluster, nodeId, model) (rate(ainode_inference_deadline_misses_total[5m]))
          / sum by (cluster, nodeId, model) (rate(ainode_inference_requests_total{outcome!="deferred"}[5m])) > 0.1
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
