package ainodebatching.fleet;

import java.util.concurrent.atomic.AtomicLong;

/**
 * Counts the heap that one statement's input takes, against a limit that all statements share.
 *
 * <p>IoTDB keeps a table function's whole input on the heap until it ends, and does not count it.
 * With this count, a fleet that is too large fails before the DataNode does.
 */
final class HeapShare {
  private static final long LIMIT_BYTES = Runtime.getRuntime().maxMemory() / 4;
  // Reserving in large steps keeps the shared counter off the path of each row.
  private static final long RESERVATION_BYTES = 1 << 20;
  private static final AtomicLong RESERVED_BY_ALL_STATEMENTS = new AtomicLong();

  private long usedBytes;
  private long reservedBytes;
  private long rows;

  /** Counts one row of this size. */
  void addRow(long bytes) {
    rows++;
    add(bytes);
  }

  /** Counts these bytes, and throws a Refusal if all statements together pass the limit. */
  void add(long bytes) {
    usedBytes += bytes;
    while (usedBytes > reservedBytes) {
      reservedBytes += RESERVATION_BYTES;
      if (RESERVED_BY_ALL_STATEMENTS.addAndGet(RESERVATION_BYTES) > LIMIT_BYTES) {
        throw Refusal.of(
            Refusal.STATEMENT_TOO_LARGE,
            "IoTDB holds the whole input in memory, and after %,d rows the fleet statements now"
                + " running fill a quarter of the DataNode's heap (%,d MiB). Select less history or"
                + " fewer series in one statement, or use the Python call.",
            rows, LIMIT_BYTES >> 20);
      }
    }
  }

  /** Gives back all that this statement has reserved. */
  void release() {
    RESERVED_BY_ALL_STATEMENTS.addAndGet(-reservedBytes);
    reservedBytes = 0;
    usedBytes = 0;
  }
}
