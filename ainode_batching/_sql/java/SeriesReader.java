package ainodebatching.fleet;

import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Objects;
import java.util.Set;
import org.apache.iotdb.udf.api.relational.access.Record;
import org.apache.iotdb.udf.api.relational.table.MapTableFunctionHandle;
import org.apache.iotdb.udf.api.relational.table.processor.TableFunctionDataProcessor;
import org.apache.iotdb.udf.api.type.Type;
import org.apache.tsfile.block.column.ColumnBuilder;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Gathers rows into series. A row has the keys, the time, the values and then the texts. */
final class SeriesReader implements TableFunctionDataProcessor {
  private static final Logger LOG = LoggerFactory.getLogger(SeriesReader.class);
  // These estimate the heap that the input takes. A series has an entry in the set of keys.
  private static final int SERIES_BYTES = 128;
  // A block's own objects and the unused ends of its arrays: 2 to 4 KiB, as measured.
  private static final int BLOCK_BYTES = 4096;
  private static final int REFERENCE_BYTES = 5;

  private final Invocation invocation;
  private final Layout layout;
  private final int keyCount;
  private final Limits limits;
  private final Statement statement = new Statement();
  private final HeapShare heap = new HeapShare();
  private final Pacer pacer;
  private final Output output;
  private final Set<List<Object>> seenKeys = new HashSet<>();

  /** It is null unless the call has covariate_data. */
  private final CovariateRows.Finder covariates;

  /** The latest row's keys, then its texts. */
  private final Object[] tags;

  private final double[] values;
  private final Type[] valueTypes;
  private Series series;

  /** IoTDB gives one Record for each block of input, and moves it from row to row. */
  private Record cursor;

  SeriesReader(Invocation invocation, Layout layout, MapTableFunctionHandle handle) {
    this.invocation = invocation;
    this.layout = layout;
    keyCount = layout.keys.size();
    limits = new Limits(invocation, layout);
    if (layout.rowsDependOnStep()) {
      invocation.mostResultRows = limits.mostResultRows();
    }
    invocation.modelVersions = layout.modelVersions;
    pacer = new Pacer(invocation, layout, limits, statement);
    output = new Output(layout, limits);
    covariates =
        layout.covariateData == null
            ? null
            : new CovariateRows.Finder(handle, layout.covariateData, heap);
    tags = new Object[keyCount + layout.texts.size()];
    values = new double[layout.doubles.size()];
    valueTypes = new Type[values.length];
  }

  @Override
  public void process(Record row, List<ColumnBuilder> block, ColumnBuilder unused) {
    try {
      int firstChangedTag = readTags(row);
      if (series == null || firstChangedTag < keyCount) {
        startSeries(row, block);
      }
      for (int column = 0; column < values.length; column++) {
        values[column] = number(row, keyCount + 1 + column, valueTypes[column]);
      }
      long time = row.isNull(keyCount) ? Frame.NULL : row.getLong(keyCount);
      boolean tagsChanged = series.rows == 0 || firstChangedTag < tags.length;
      series.add(time, values, tags, tagsChanged, limits);
    } catch (Refusal refusal) {
      throw logged(refusal);
    }
  }

  @Override
  public void finish(List<ColumnBuilder> block, ColumnBuilder unused) {
    try {
      output.into(block);
      if (series != null) {
        pacer.add(series, output);
      }
      pacer.finish(output);
    } catch (Refusal refusal) {
      throw logged(refusal);
    }
  }

  @Override
  public void beforeDestroy() {
    statement.end();
    heap.release();
  }

  /** Logs the refusal too, since a SELECT between two fetches only learns that its query is gone. */
  private Refusal logged(Refusal refusal) {
    String reason = refusal.getMessage().replaceAll("\\p{Cntrl}", " ");
    LOG.warn("{} for {} failed: {}", invocation.function, invocation.caller, reason);
    return refusal.in(invocation.function);
  }

  /** Reads the tags and counts the row against the heap. Returns the first tag that has changed. */
  private int readTags(Record row) {
    int firstChanged = tags.length;
    long bytes = Limits.NUMBER_BYTES * (1L + values.length) + (row == cursor ? 0 : BLOCK_BYTES);
    cursor = row;
    for (int tag = tags.length - 1; tag >= 0; tag--) {
      int column = tag < keyCount ? tag : tag + 1 + values.length;
      Object value = row.isNull(column) ? null : row.getObject(column);
      if (value == tags[tag]) {
        bytes += REFERENCE_BYTES;
        continue;
      }
      bytes += Limits.bytes(value);
      if (!Objects.equals(value, tags[tag])) {
        firstChanged = tag;
      }
      tags[tag] = value;
    }
    heap.addRow(firstChanged < keyCount ? bytes + SERIES_BYTES : bytes);
    return firstChanged;
  }

  /** Hands the finished series to the pacer, and starts the one that this row belongs to. */
  private void startSeries(Record row, List<ColumnBuilder> block) {
    int expectedRows = 0;
    if (series == null) {
      Arrays.setAll(valueTypes, column -> row.getDataType(keyCount + 1 + column));
    } else {
      expectedRows = series.rows;
      pacer.add(series, output.into(block));
    }
    Object[] keys = Arrays.copyOf(tags, keyCount);
    series = new Series(keys, values.length, layout.texts.size(), expectedRows);
    if (covariates != null) {
      series.covariates = covariates.find(series.keys);
    }
    if (!seenKeys.add(Arrays.asList(series.keys))) {
      throw Refusal.of(
          Refusal.INFERENCE_ERROR,
          "IoTDB did not deliver the rows of %s together. Try the keys in the order of the"
              + " table's tags, ascending.",
          Arrays.toString(series.keys));
    }
  }

  private static double number(Record row, int column, Type type) {
    if (row.isNull(column)) {
      return Double.NaN;
    }
    switch (type) {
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
