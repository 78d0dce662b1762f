package ainodebatching.fleet;

import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import org.apache.tsfile.utils.Binary;

/** One series: its rows on the way in, then its forecast or the reason why it has none. */
final class Series {
  static final Binary OK = new Binary("ok", StandardCharsets.UTF_8);

  final Object[] keys;
  int rows;
  long[] times = new long[128];
  final double[][] values;

  /** Null if no row had a time. */
  Long lastTime;

  Binary status = OK;

  /** The time columns and the value columns of the forecast. */
  long[][] forecastTimes;

  double[][] forecastValues;

  Series(Object[] keys, int columns) {
    this.keys = keys;
    values = new double[columns][times.length];
  }

  void add(long time, double[] row) {
    if (lastTime == null || time > lastTime) {
      lastTime = time;
    }
    if (failed()) {
      return;
    }
    if (rows == times.length) {
      resize(2 * rows);
    }
    times[rows] = time;
    for (int column = 0; column < row.length; column++) {
      values[column][rows] = row[column];
    }
    rows++;
  }

  void fail(String reason) {
    status = new Binary(reason, StandardCharsets.UTF_8);
    rows = 0;
    resize(0);
  }

  boolean failed() {
    return status != OK;
  }

  private void resize(int capacity) {
    times = Arrays.copyOf(times, capacity);
    for (int column = 0; column < values.length; column++) {
      values[column] = Arrays.copyOf(values[column], capacity);
    }
  }
}
