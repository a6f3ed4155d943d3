# Values for prometheus-adapter's Helm chart. They give the autoscaler its metrics.
rules:
  custom:
    # The llmapi backend.
    - seriesQuery: tritok_engine_requests{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: tritok_waiting_requests
      metricsQuery: sum(avg_over_time(<<.Series>>{state="waiting",<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
    - seriesQuery: tritok_engine_kv_cache_use{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: tritok_kv_cache_use
      metricsQuery: sum(avg_over_time(<<.Series>>{<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
    # NVIDIA's C++ backend.
    - seriesQuery: nv_trt_llm_request_metrics{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: trtllm_waiting_requests
      metricsQuery: sum(avg_over_time(<<.Series>>{request_type="waiting",<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
    - seriesQuery: nv_trt_llm_request_metrics{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: trtllm_active_share
      metricsQuery: >-
        sum(avg_over_time(<<.Series>>{request_type="active",<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
        / sum(avg_over_time(<<.Series>>{request_type="max",<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
    - seriesQuery: nv_trt_llm_kv_cache_block_metrics{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: trtllm_kv_cache_use
      metricsQuery: sum(avg_over_time(<<.Series>>{kv_cache_block_type="fraction",<<.LabelMatchers>>}[1m])) by (<<.GroupBy>>)
    # Any backend, for an autoscaler of your own.
    - seriesQuery: tritok_output_tokens_total{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: tritok_output_tokens_per_second
      metricsQuery: sum(rate(<<.Series>>{<<.LabelMatchers>>}[2m])) by (<<.GroupBy>>)
    - seriesQuery: tritok_input_tokens_total{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: {resource: namespace}
          pod: {resource: pod}
      name:
        as: tritok_input_tokens_per_second
      metricsQuery: sum(rate(<<.Series>>{<<.LabelMatchers>>}[2m])) by (<<.GroupBy>>)
