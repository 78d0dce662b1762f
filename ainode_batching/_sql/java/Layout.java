package ainodebatching.fleet;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.apache.iotdb.udf.api.type.Type;

/**
 * The node's answer to a request with no series: the columns to send, those that come back, and the
 * limits. Gson fills these fields by name, and docs/fleet-format.md explains them.
 */
final class Layout {
  List<Integer> keys;
  int time;
  List<Integer> doubles;
  List<Integer> texts;
  String[][] outputs;
  long resultRows;
  long resultRowsPerRow;
  long resultTicks;
  long longestStepTicks;
  long resultTextBytes;
  int callsPerSeries;
  int mostSeries;
  int mostRows;
  long mostBytes;
  Map<String, String> modelVersions;

  /** Input rows before this time give no result rows. It is null if every row may give some. */
  Long resultSince;

  /** It is null unless the call has covariate_data. */
  CovariateData covariateData;

  /** install-sql writes the class Pacing from wire/pacing.py, which explains its fields. */
  Pacing pacing = new Pacing();

  /** The columns to send of covariate_data. */
  static final class CovariateData {
    List<Integer> keys;
    List<Integer> dataKeys;
    int time;
    List<Integer> doubles;
    List<Integer> texts;
  }

  /** Returns whether the number of result rows depends on a step that only the node finds. */
  boolean rowsDependOnStep() {
    return resultTicks > 0;
  }

  /** Returns the columns of data that are needed, in the order in which SeriesReader gets them. */
  List<Integer> required() {
    List<Integer> required = new ArrayList<>(keys);
    required.add(time);
    required.addAll(doubles);
    required.addAll(texts);
    return required;
  }

  /** Returns the SQL type of each output. */
  Type[] outputTypes() {
    return Arrays.stream(outputs).map(output -> type(output[1])).toArray(Type[]::new);
  }

  /** Counts the outputs that have one of these types. */
  int count(Type... types) {
    return (int) Arrays.stream(outputTypes()).filter(Arrays.asList(types)::contains).count();
  }

  private static Type type(String name) {
    switch (name) {
      case "integer":
        return Type.INT64;
      case "text":
        return Type.STRING;
      default:
        return Type.valueOf(name.toUpperCase(Locale.ROOT));
    }
  }
}
