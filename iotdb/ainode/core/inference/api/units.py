def size_text(size_bytes: float) -> str:
    if abs(size_bytes) >= 1024**3:
        return f"{size_bytes / 1024**3:.1f} GiB"
    return f"{size_bytes / 1024**2:.0f} MiB"
