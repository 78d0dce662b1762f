package ainodebatching.fleet;

import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Locale;
import java.util.Objects;
import java.util.Set;
import org.apache.iotdb.udf.api.relational.access.Record;
import org.apache.iotdb.udf.api.relational.table.processor.TableFunctionDataProcessor;
import org.apache.tsfile.block.column.ColumnBuilder;

/** Gathers rows into series. A row has the keys, the time, the values and then the labels. */
final class Pipe implements TableFunctionDataProcessor {
  // Our entry in the set of keys.
  private static final int SERIES_BYTES = 128;
  // A block's own objects and the unused ends of its arrays: 2 to 4 KiB, as measured.
  private static final int BLOCK_BYTES = 4096;
  private static final int REFERENCE_BYTES = 5;

  private final Job job;
  private final Limits limits;
  private final Statement statement = new Statement();
  private final HeapShare heap = new HeapShare();
  private final Window window;
  private final Output output;
  private final Set<List<Object>> seenKeys = new HashSet<>();

  /** The latest row's keys, then its labels. */
  private final Object[] tags;

  private final double[] values;
  private Series series;

  /** IoTDB gives one Record for each block of input, and moves it from row to row. */
  private Record cursor;

  Pipe(Job job) {
    this.job = job;
    limits = new Limits(job);
    window = new Window(job, limits, statement);
    output = new Output(job, limits);
    tags = new Object[job.keys + job.labels.size()];
    values = new double[job.inputColumns()];
  }

  @Override
  public void process(Record row, List<ColumnBuilder> block, ColumnBuilder unused) {
    int changed = readTags(row);
    if (series == null || changed < job.keys) {
      if (series != null) {
        window.add(series, output.into(block));
      }
      startSeries();
    } else if (changed < tags.length && !series.failed()) {
      series.fail(
          "The column "
              + job.labels.get(changed - job.keys)
              + " changes within this series. Add it to ORDER BY if it tells series apart, or"
              + " leave it out of data.");
    }
    // An outer join can give a row with no time, which has no place in a series.
    if (!row.isNull(job.keys)) {
      addRow(row);
    }
  }

  @Override
  public void finish(List<ColumnBuilder> block, ColumnBuilder unused) {
    output.into(block);
    if (series != null) {
      window.add(series, output);
    }
    window.finish(output);
  }

  @Override
  public void beforeDestroy() {
    statement.end();
    heap.release();
  }

  /** Counts the row against the heap. Returns the first tag that differs from the row before. */
  private int readTags(Record row) {
    int changed = tags.length;
    long bytes = Limits.NUMBER_BYTES * (1L + values.length) + (row == cursor ? 0 : BLOCK_BYTES);
    cursor = row;
    for (int tag = tags.length - 1; tag >= 0; tag--) {
      int column = tag < job.keys ? tag : tag + 1 + values.length;
      Object value = row.isNull(column) ? null : row.getObject(column);
      if (value == tags[tag]) {
        bytes += REFERENCE_BYTES;
        continue;
      }
      bytes += Limits.bytes(value);
      if (!Objects.equals(value, tags[tag])) {
        changed = tag;
      }
      tags[tag] = value;
    }
    heap.addRow(changed < job.keys ? bytes + SERIES_BYTES : bytes);
    return changed;
  }

  private void startSeries() {
    series = new Series(Arrays.copyOf(tags, job.keys), values.length);
    if (!seenKeys.add(Arrays.asList(series.keys))) {
      throw Refusal.ofRun(
          "IoTDB did not deliver the rows of %s together. Try the keys in the order of the"
              + " table's tags, ascending.",
          Arrays.toString(series.keys));
    }
  }

  private void addRow(Record row) {
    if (series.rows == limits.chunkRows) {
      series.fail(
          String.format(
              Locale.ROOT,
              "The series has more than the %,d rows that fit one request. Select less history.",
              limits.chunkRows));
    }
    for (int n = 0; n < values.length; n++) {
      values[n] = number(row, job.keys + 1 + n);
    }
    series.add(row.getLong(job.keys), values);
  }

  private static double number(Record row, int column) {
    if (row.isNull(column)) {
      return Double.NaN;
    }
    switch (row.getDataType(column)) {
      case BOOLEAN:
        return row.getBoolean(column) ? 1 : 0;
      case INT32:
        return row.getInt(column);
      case INT64:
        return row.getLong(column);
      case FLOAT:
        return row.getFloat(column);
      default:
        return row.getDouble(column);
    }
  }
}
