package ainodebatching.fleet;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.DoubleBuffer;
import java.nio.IntBuffer;
import java.nio.LongBuffer;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.concurrent.TimeUnit;
import org.apache.iotdb.commons.queryengine.utils.TimestampPrecisionUtils;

/** The fleet call's wire format. Keys never travel: a reply lists series in the request's order. */
final class Frame {
  static final int VERSION = 1;

  // FF 46 4C 54, which a reader of TsBlocks takes for a negative column count.
  private static final int MAGIC = 0x544C46FF;
  private static final int REQUEST_HEADER_BYTES = 64;

  private Frame() {}

  static ByteBuffer request(int version, Job job, List<Series> chunk) {
    int rows = chunk.stream().mapToInt(series -> series.rows).sum();
    byte[] zone = job.zone.getBytes(StandardCharsets.UTF_8);
    int numbers = job.quantiles.length + rows * (1 + job.inputColumns());
    byte[] frame =
        new byte[REQUEST_HEADER_BYTES + 8 * numbers + 4 * (chunk.size() + 1) + zone.length];
    ByteBuffer out = ByteBuffer.wrap(frame).order(ByteOrder.LITTLE_ENDIAN);
    out.putInt(MAGIC).putInt(version).putInt(chunk.size()).putInt(rows);
    out.putInt(job.targets).putInt(job.covariates).putInt(job.quantiles.length);
    out.putInt(job.backtest);
    out.putLong(TimestampPrecisionUtils.currPrecision.convert(1, TimeUnit.SECONDS));
    // No months: IoTDB refuses them in an argument.
    out.putLong(job.interval).putLong(job.startTime).putInt(0).putInt(zone.length);
    take(out, 8 * job.quantiles.length).asDoubleBuffer().put(job.quantiles);
    LongBuffer times = take(out, 8 * rows).asLongBuffer();
    chunk.forEach(series -> times.put(series.times, 0, series.rows));
    for (int column = 0; column < job.inputColumns(); column++) {
      DoubleBuffer values = take(out, 8 * rows).asDoubleBuffer();
      for (Series series : chunk) {
        values.put(series.values[column], 0, series.rows);
      }
    }
    int offset = 0;
    out.putInt(offset);
    for (Series series : chunk) {
      offset += series.rows;
      out.putInt(offset);
    }
    out.put(zone);
    return ByteBuffer.wrap(frame);
  }

  /** Gives each series its forecast or its failure. False if this is not the chunk's reply. */
  static boolean readReply(ByteBuffer reply, Job job, List<Series> chunk) {
    ByteBuffer in = reply.slice().order(ByteOrder.LITTLE_ENDIAN);
    if (in.remaining() < 24
        || in.getInt() != MAGIC
        || in.getInt() != VERSION
        || in.getInt() != chunk.size()) {
      return false;
    }
    int rows = in.getInt();
    int columns = in.getInt();
    int messages = in.getInt();
    long arrayBytes = 8L * rows * (job.timeColumns() + columns) + 8L * chunk.size();
    if (rows < 0
        || messages < 0
        || (columns != job.replyColumns() && !chunk.isEmpty())
        || arrayBytes + 4L * messages > in.remaining()) {
      return false;
    }
    LongBuffer[] times = new LongBuffer[job.timeColumns()];
    for (int column = 0; column < times.length; column++) {
      times[column] = take(in, 8 * rows).asLongBuffer();
    }
    DoubleBuffer[] values = new DoubleBuffer[job.replyColumns()];
    for (int column = 0; column < values.length; column++) {
      values[column] = take(in, 8 * rows).asDoubleBuffer();
    }
    IntBuffer counts = take(in, 4 * chunk.size()).asIntBuffer();
    IntBuffer statuses = take(in, 4 * chunk.size()).asIntBuffer();
    String[] reasons = new String[messages];
    for (int n = 0; n < messages; n++) {
      int length = in.remaining() < 4 ? -1 : in.getInt();
      if (length < 0 || length > in.remaining()) {
        return false;
      }
      reasons[n] = StandardCharsets.UTF_8.decode(take(in, length)).toString();
    }
    for (Series series : chunk) {
      int count = counts.get();
      int status = statuses.get();
      if (count < 0 || count > times[0].remaining() || status < 0 || status > messages) {
        return false;
      }
      if (status > 0) {
        series.fail(reasons[status - 1]);
        continue;
      }
      series.forecastTimes = new long[times.length][count];
      series.forecastValues = new double[values.length][count];
      for (int column = 0; column < times.length; column++) {
        times[column].get(series.forecastTimes[column]);
      }
      for (int column = 0; column < values.length; column++) {
        values[column].get(series.forecastValues[column]);
      }
    }
    return !times[0].hasRemaining() && !in.hasRemaining();
  }

  /** The next bytes as a buffer of their own. */
  private static ByteBuffer take(ByteBuffer buffer, int bytes) {
    ByteBuffer part = buffer.slice().order(ByteOrder.LITTLE_ENDIAN);
    part.limit(bytes);
    buffer.position(buffer.position() + bytes);
    return part;
  }
}
