package ainodebatching.fleet;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Objects;
import org.apache.tsfile.utils.Binary;

/** One series: its rows on the way in, then its place in the node's reply. */
final class Series {
  static final int FIRST_CAPACITY = 128;

  // One long series must not make the short ones after it large.
  private static final int MOST_EXPECTED_ROWS = 8192;
  // A frame holds a run's number of rows and its text's length.
  private static final int RUN_HEADER_BYTES = 2 * Integer.BYTES;
  // The node infers the step from 512 rows, where as few as a tenth of the gaps can decide it.
  private static final int MOST_ODD_GAPS = 50;

  final Object[] keys;
  int rows;
  long[] times;
  final double[][] values;
  final List<List<Run>> texts = new ArrayList<>();

  /** The size of its rows in a request. */
  int bytes;

  /** The frame with its rows of covariate_data, or null. */
  byte[] covariates;

  /** Why we have given up on it, or null. It is still sent, as the node writes its failure row. */
  String abandonedFor;

  Frame reply;
  int numberInReply;

  /** The last entry of each list in `texts`, which is needed for every row. */
  private final Run[] lastRuns;

  /** A run of adjacent rows that have the same text. */
  static final class Run {
    final Object value;
    final byte[] bytes;
    int rows;

    Run(Object value) {
      this.value = value;
      bytes =
          value instanceof Binary
              ? ((Binary) value).getValues()
              : Objects.toString(value, "").getBytes(StandardCharsets.UTF_8);
    }
  }

  Series(Object[] keys, int doubleCount, int textCount) {
    this(keys, doubleCount, textCount, FIRST_CAPACITY);
  }

  /** Makes a series with room for the expected rows, so that its arrays seldom have to grow. */
  Series(Object[] keys, int doubleCount, int textCount, int expectedRows) {
    this.keys = keys;
    times = new long[Math.max(FIRST_CAPACITY, Math.min(expectedRows, MOST_EXPECTED_ROWS))];
    values = new double[doubleCount][times.length];
    lastRuns = new Run[textCount];
    for (int column = 0; column < textCount; column++) {
      texts.add(new ArrayList<>(1));
    }
  }

  /** Returns the size of its frame of covariate_data. */
  int covariateBytes() {
    return covariates == null ? 0 : covariates.length;
  }

  /**
   * Adds a row, or gives up on the series if it no longer fits one request.
   *
   * @param tags the row's keys, and then its texts
   * @param tagsChanged false if the tags are those of the row before, so they need not be read
   */
  void add(long time, double[] row, Object[] tags, boolean tagsChanged, Limits limits) {
    long rowBytes = rowBytes(tags, tagsChanged);
    long requestBytes = bytes + rowBytes + covariateBytes();
    if (abandonedFor == null && limits.fitsRequest(rows + 1, requestBytes)) {
      store(time, row, tags, tagsChanged, rowBytes);
    } else {
      dropRow(time);
    }
  }

  /** Adds a row as `add` does, but with no limit. */
  void append(long time, double[] row, Object[] tags, boolean tagsChanged) {
    store(time, row, tags, tagsChanged, rowBytes(tags, tagsChanged));
  }

  private void store(long time, double[] row, Object[] tags, boolean tagsChanged, long rowBytes) {
    bytes += (int) rowBytes;
    if (rows == times.length) {
      grow();
    }
    times[rows] = time;
    for (int column = 0; column < row.length; column++) {
      values[column][rows] = row[column];
    }
    if (tagsChanged) {
      startRuns(tags);
    }
    for (Run run : lastRuns) {
      run.rows++;
    }
    rows++;
  }

  /**
   * Returns a step that is no longer than the one which the node will find: nearly all gaps between
   * the rows are at least this long. Gaps below `shortest` do not count, unless most are below it.
   */
  long shortStep(long shortest) {
    long[] gaps = new long[rows];
    int gapCount = 0;
    int shorterCount = 0;
    for (int row = 1; row < rows; row++) {
      long gap = Math.abs(times[row] - times[row - 1]);
      if (gap >= shortest) {
        gaps[gapCount++] = gap;
      } else if (gap > 0) {
        shorterCount++;
      }
    }
    if (shorterCount > 3 * gapCount) {
      return shortest;
    }
    if (gapCount == 0) {
      return Long.MAX_VALUE;
    }
    Arrays.sort(gaps, 0, gapCount);
    return gaps[Math.min(gapCount / 10, MOST_ODD_GAPS)];
  }

  /** Counts its rows at or after a time. They may be in any order. */
  long rowsSince(long since) {
    return Arrays.stream(times, 0, rows).filter(time -> time >= since).count();
  }

  /** Returns the number of rows in its result, once the node has answered. */
  int resultRows() {
    return reply.offsets[numberInReply + 1] - reply.offsets[numberInReply];
  }

  private void dropRow(long time) {
    if (abandonedFor == null) {
      abandonedFor =
          String.format(
              Locale.ROOT,
              "The series has more than the %,d rows that fit one request. Select less history.",
              rows);
    }
    // The node needs the latest time, whatever else is left out.
    int lastRow = Math.max(rows - 1, 0);
    times[lastRow] = Math.max(times[lastRow], time);
  }

  private long rowBytes(Object[] tags, boolean tagsChanged) {
    return Long.BYTES * (1L + values.length) + (tagsChanged ? newRunBytes(tags) : 0);
  }

  private long newRunBytes(Object[] tags) {
    long runBytes = 0;
    for (int column = 0; column < lastRuns.length; column++) {
      if (startsRun(column, tags)) {
        runBytes += RUN_HEADER_BYTES + new Run(tags[keys.length + column]).bytes.length;
      }
    }
    return runBytes;
  }

  private void startRuns(Object[] tags) {
    for (int column = 0; column < lastRuns.length; column++) {
      if (startsRun(column, tags)) {
        lastRuns[column] = new Run(tags[keys.length + column]);
        texts.get(column).add(lastRuns[column]);
      }
    }
  }

  private boolean startsRun(int column, Object[] tags) {
    return rows == 0 || !Objects.equals(lastRuns[column].value, tags[keys.length + column]);
  }

  private void grow() {
    times = Arrays.copyOf(times, 2 * rows);
    for (int column = 0; column < values.length; column++) {
      values[column] = Arrays.copyOf(values[column], 2 * rows);
    }
  }
}
