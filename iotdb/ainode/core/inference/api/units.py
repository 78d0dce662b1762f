def size_text(size_bytes: float) -> str:
    if abs(size_bytes) >= 1024**3:
        return f"{size_bytes / 1024**3:.1f} GiB"
    if 0 < size_bytes < 1024**2:
        return f"{size_bytes / 1024:.0f} KiB"
    return f"{size_bytes / 1024**2:.0f} MiB"
