package ainodebatching.fleet;

import java.util.Iterator;
import java.util.List;
import org.apache.tsfile.block.column.ColumnBuilder;

/** Copies forecasts into the block that IoTDB is building. */
final class Output {
  private final Job job;
  private final Limits limits;
  private List<ColumnBuilder> block;
  private long blockBytes;

  Output(Job job, Limits limits) {
    this.job = job;
    this.limits = limits;
  }

  /** IoTDB starts an empty block for each slice of input, and one more at the end. */
  Output into(List<ColumnBuilder> builders) {
    block = builders;
    if (block.get(0).getPositionCount() == 0) {
      blockBytes = 0;
    }
    return this;
  }

  void write(Series series) {
    int rows = series.failed() ? 1 : series.forecastTimes[0].length;
    blockBytes += rows * limits.rowBytes(series.keys, series.status);
    if (blockBytes > limits.largestBlockBytes) {
      throw Refusal.ofRun(
          "the series are so short beside their forecasts that one block of data gives more than"
              + " the %,d KiB that this DataNode can pass on at once. Select more history, lower"
              + " output_length or backtest, or use the Python call.",
          limits.largestBlockBytes >> 10);
    }
    Iterator<ColumnBuilder> columns = block.iterator();
    for (Object key : series.keys) {
      repeat(columns.next(), key, rows);
    }
    if (series.failed()) {
      // A time lets INSERT INTO store the row.
      for (int column = 0; column < job.timeColumns(); column++) {
        repeat(columns.next(), series.lastTime, 1);
      }
      for (int column = 0; column < job.replyColumns(); column++) {
        columns.next().appendNull();
      }
    } else {
      for (long[] times : series.forecastTimes) {
        copy(times, columns.next());
      }
      for (double[] values : series.forecastValues) {
        copy(values, columns.next());
      }
    }
    repeat(columns.next(), series.status, rows);
  }

  private static void repeat(ColumnBuilder column, Object value, int rows) {
    for (int row = 0; row < rows; row++) {
      if (value == null) {
        column.appendNull();
      } else {
        column.writeObject(value);
      }
    }
  }

  private static void copy(long[] times, ColumnBuilder column) {
    for (long time : times) {
      column.writeLong(time);
    }
  }

  private static void copy(double[] values, ColumnBuilder column) {
    for (double value : values) {
      if (Double.isNaN(value)) {
        column.appendNull();
      } else {
        column.writeDouble(value);
      }
    }
  }
}
