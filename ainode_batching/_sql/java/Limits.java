package ainodebatching.fleet;

import java.nio.charset.StandardCharsets;
import java.util.Collections;
import org.apache.iotdb.db.conf.IoTDBDescriptor;
import org.apache.iotdb.rpc.TSStatusCode;
import org.apache.iotdb.udf.api.type.Type;
import org.apache.tsfile.utils.Binary;

/** Works out what fits a request and a result block, from this DataNode's present settings. */
final class Limits {
  /** What IoTDB charges a block for one number: eight bytes, and one for its NULL flag. */
  static final int NUMBER_BYTES = 9;

  private static final long LARGEST_BLOCK_BYTES = 36_000_000;
  // This leaves room for the header, the offsets, the options and Thrift's envelope.
  private static final long FRAME_EXTRA_BYTES = 256 << 10;
  // IoTDB charges a block this much for one text value, besides its bytes.
  private static final int TEXT_BYTES = 48;
  // Any series may fail, and then gives a row with a long status.
  private static final int FAILED_ROW_BYTES = 1024;

  /** The largest block that IoTDB can pass on. It never splits our output for one input block. */
  private final long largestBlockBytes;

  /** The block size to aim for, which is less since a plan's exchanges share its memory. */
  final long blockBytes;

  /** The most bytes of rows in a request. IoTDB reports a larger frame as a failure to connect. */
  final long requestBytes;

  private final Layout layout;
  private final long outputBytesPerRow;

  Limits(Invocation invocation, Layout layout) {
    this.layout = layout;
    long maxFrameBytes = IoTDBDescriptor.getInstance().getConfig().getThriftMaxFrameSize();
    long fragmentBytes =
        IoTDBDescriptor.getInstance().getMemoryConfig().getMaxBytesPerFragmentInstance();
    long payloadBytes = Math.max(maxFrameBytes / 2, maxFrameBytes - FRAME_EXTRA_BYTES);
    byte[] head = invocation.head(Collections.emptyList()).getBytes(StandardCharsets.UTF_8);
    requestBytes = Math.min(payloadBytes, layout.mostBytes) - head.length;
    largestBlockBytes = Math.min(Math.min(payloadBytes, fragmentBytes), LARGEST_BLOCK_BYTES);
    blockBytes = Math.min(largestBlockBytes / 4, fragmentBytes / 8);
    long textColumns = layout.count(Type.STRING);
    long numberColumns = layout.outputs.length - textColumns;
    outputBytesPerRow = TEXT_BYTES * textColumns + NUMBER_BYTES * numberColumns;
  }

  /** Returns whether so many rows and bytes fit one request. */
  boolean fitsRequest(long rows, long bytes) {
    return rows <= layout.mostRows && bytes <= requestBytes;
  }

  /**
   * Returns the most result rows that one series may have. They get a quarter of a block, because
   * the last block holds the last two series, and their keys need the rest.
   */
  long mostResultRows() {
    long rowBytes = rowBytes(new Object[layout.keys.size()]) + layout.resultTextBytes;
    return largestBlockBytes / 4 / rowBytes;
  }

  /**
   * Refuses a call in which every series would have too many result rows. If the number depends on
   * the step, the node instead fails each series that has too many.
   */
  void checkOneResultFits() {
    if (!layout.rowsDependOnStep() && layout.resultRows > mostResultRows()) {
      throw Refusal.of(
          TSStatusCode.SEMANTIC_ERROR,
          "each series would give %,d rows, and this DataNode has room for %,d such rows."
              + " Ask for fewer, or use the Python call.",
          layout.resultRows,
          mostResultRows());
    }
  }

  /** Returns a high estimate of a series' result rows, without those for each of its input rows. */
  long resultRows(Series series) {
    if (!layout.rowsDependOnStep()) {
      return layout.resultRows;
    }
    long maxRows = Math.min(layout.resultRows, mostResultRows());
    // A much shorter step gives too many rows, so such a gap is a row that was sent twice.
    long shortestStep = Math.max(1, layout.resultTicks / layout.resultRows / 2);
    long step = Math.min(series.shortStep(shortestStep), layout.longestStepTicks);
    // Each window rounds its rows up.
    return Math.min(maxRows, layout.resultTicks / step + layout.callsPerSeries);
  }

  /** Returns the bytes that a series with so many result rows adds to a block, or to a reply. */
  long resultBytes(Series series, long resultRows) {
    long inputRows =
        layout.resultSince == null ? series.rows : series.rowsSince(layout.resultSince);
    long rows = resultRows + layout.resultRowsPerRow * inputRows;
    return rows * (rowBytes(series.keys) + layout.resultTextBytes) + FAILED_ROW_BYTES;
  }

  /** Throws a Refusal if IoTDB could not pass on a block of this size. */
  void checkBlock(long bytes) {
    if (bytes > largestBlockBytes) {
      throw Refusal.of(
          Refusal.STATEMENT_TOO_LARGE,
          "the series are so short compared with their results that one block of data gives more"
              + " than the %,d KiB that this DataNode can pass on at once. Select more history, ask"
              + " for fewer rows of each series, or use the Python call.",
          largestBlockBytes >> 10);
    }
  }

  /** Returns the bytes of one result row with these keys, without the contents of its texts. */
  long rowBytes(Object[] keys) {
    long bytes = outputBytesPerRow;
    for (Object key : keys) {
      bytes += bytes(key);
    }
    return bytes;
  }

  /** Returns what IoTDB charges a block for one value. */
  static long bytes(Object value) {
    return value instanceof Binary ? TEXT_BYTES + ((Binary) value).getLength() : NUMBER_BYTES;
  }
}
