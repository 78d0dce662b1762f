"""One properties file, as people and their editors save it."""

RATIO = "ain_inference_memory_usage_ratio"
CLEAN = (
    f"{RATIO}=0.4\n"
    "ain_inference_scheduling_profile=throughput\n"
    "ain_inference_batch_interval_in_ms=7\n"
    "ain_thrift_compression_enabled=1\n"
    "cluster_name=prod\n"
)
EXPECTED = {
    RATIO: 0.4,
    "ain_inference_scheduling_profile": "throughput",
    "ain_inference_batch_waiting_window_in_ms": 7,
    "ain_thrift_compression_enabled": True,
    "cluster_name": "prod",
    "ain_inference_request_timeout_in_ms": 50_000,
}
FORMS = {
    "clean": CLEAN.encode(),
    "bom before a key": CLEAN.encode("utf-8-sig"),
    "bom before a comment": f"# note\n{CLEAN}".encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n").encode(),
    "notepad utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 big-endian": f"\ufeff{CLEAN}".encode("utf-16-be"),
    "colons": CLEAN.replace("=", ": ").encode(),
    "spaces": CLEAN.replace("=", "  =  ").replace("\n", " \t\n  ").encode(),
    "bang comment": f"! note\n{CLEAN}".encode(),
    "line without a value": f"stray\n{CLEAN}".encode(),
    "continuation": CLEAN.replace("throughput", "through\\\n    put").encode(),
    "gbk comment": f"# 推理配置\n{CLEAN}".encode("gbk"),
    "letter case": CLEAN.replace("throughput", "ThroughPut").replace("=1", "=TRUE").encode(),
    "trailing comments": CLEAN.replace("=7", "=7 # ms").replace("put\n", "put  # busy\n").encode(),
    "true": CLEAN.replace("=1", "=true").encode(),
    "quotes": CLEAN.replace("prod", '"prod"').encode(),
    "blank value": f"ain_inference_request_timeout_in_ms=\nain_rpc_address=\n{CLEAN}".encode(),
    "set twice": f"{RATIO}=0.2\n{CLEAN}".encode(),
    "no final newline": CLEAN.strip().encode(),
}
AMBIGUOUS_RATIOS = ["0,55", "55%", "55"]
