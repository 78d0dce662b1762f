package ainodebatching.fleet;

import org.apache.iotdb.db.conf.IoTDBDescriptor;
import org.apache.tsfile.utils.Binary;

/** What fits a frame and a result block, on this DataNode with its present settings. */
final class Limits {
  static final int CHUNK_SERIES = 4096;
  static final int NUMBER_BYTES = 9;

  private static final long NODE_ROWS = 1_000_000;
  private static final long NODE_VALUES = 4_000_000;
  private static final long NODE_FRAME_BYTES = 32 << 20;
  // The header, the offsets, the options and Thrift's envelope.
  private static final long FRAME_EXTRA_BYTES = 256 << 10;
  // What IoTDB charges a block for one text value, besides its bytes.
  private static final int TEXT_BYTES = 48;
  private static final int FAILED_ROW_BYTES = 1024;

  /** The input rows of one request. IoTDB reports a larger frame as a failure to connect. */
  final int chunkRows;

  /** IoTDB never splits what we emit for one block of input, and cannot pass on more than this. */
  final long largestBlockBytes;

  /** What we aim to stay under, since a plan divides its allowance among its exchanges. */
  final long blockBytes;

  private final Job job;

  Limits(Job job) {
    this.job = job;
    long frame = IoTDBDescriptor.getInstance().getConfig().getThriftMaxFrameSize();
    long allowance =
        IoTDBDescriptor.getInstance().getMemoryConfig().getMaxBytesPerFragmentInstance();
    long payload = Math.max(frame / 2, frame - FRAME_EXTRA_BYTES);
    long rows =
        Math.min(payload, NODE_FRAME_BYTES - FRAME_EXTRA_BYTES) / (8L * (1 + job.inputColumns()));
    chunkRows = (int) Math.min(rows, Math.min(NODE_ROWS, NODE_VALUES / job.inputColumns()));
    largestBlockBytes = Math.min(Math.min(payload, allowance), NODE_VALUES * NUMBER_BYTES);
    blockBytes = Math.min(largestBlockBytes / 4, allowance / 8);
  }

  void checkOneForecastFits() {
    // The last block holds the last two series, and the rest is for their keys.
    long rows = largestBlockBytes / 4 / rowBytes(new Object[job.keys], Series.OK);
    if (job.forecastRows() > rows) {
      throw Refusal.ofArgument(
          "each series would give %,d rows, and this DataNode has room for %,d such rows."
              + " Lower output_length or backtest, or use the Python call.",
          job.forecastRows(), rows);
    }
  }

  /** The most that a series with these keys adds to a block, and so also to a reply. */
  long forecastBytes(Object[] keys) {
    return job.forecastRows() * rowBytes(keys, Series.OK) + FAILED_ROW_BYTES;
  }

  long rowBytes(Object[] keys, Binary status) {
    long bytes = (long) NUMBER_BYTES * (job.timeColumns() + job.replyColumns()) + bytes(status);
    for (Object key : keys) {
      bytes += bytes(key);
    }
    return bytes;
  }

  static long bytes(Object value) {
    return value instanceof Binary ? TEXT_BYTES + ((Binary) value).getLength() : NUMBER_BYTES;
  }
}
