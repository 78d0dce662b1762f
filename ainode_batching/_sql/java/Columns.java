package ainodebatching.fleet;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;
import java.util.function.IntPredicate;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.iotdb.udf.api.relational.table.MapTableFunctionHandle;
import org.apache.iotdb.udf.api.relational.table.argument.DescribedSchema;
import org.apache.iotdb.udf.api.relational.table.argument.TableArgument;
import org.apache.iotdb.udf.api.type.Type;

/** Gives each column of data its role, and names the columns of the result. */
final class Columns {
  final List<Integer> keys = new ArrayList<>();
  final List<Integer> targets = new ArrayList<>();
  final List<Integer> covariates = new ArrayList<>();

  /** Text columns with no role. One that changes within a series may be a forgotten key. */
  final List<Integer> labels = new ArrayList<>();

  private final TableArgument data;
  private final int time;

  Columns(TableArgument data, MapTableFunctionHandle arguments) {
    this.data = data;
    time = findTime((String) arguments.getProperty(Job.TIMECOL));
    findKeys();
    String targetNames = (String) arguments.getProperty(Job.TARGETS);
    String covariateNames = (String) arguments.getProperty(Job.COVARIATES);
    assign(covariates, "covariates", covariateNames, true);
    assign(targets, "targets", targetNames, false);
    if (targets.isEmpty()) {
      targets.addAll(where(column -> isFree(column) && isNumeric(column)));
    }
    if (targets.isEmpty()) {
      throw Refusal.ofArgument(
          "data has no numeric column to forecast, besides its keys and covariates. It has %s.",
          listed(where(column -> true)));
    }
    if (targets.stream().anyMatch(column -> name(column).isEmpty())) {
      throw Refusal.ofArgument("a numeric column of data has no name. Give it one with AS.");
    }
    labels.addAll(where(column -> isFree(column) && isText(column)));
  }

  /** The order in which the pipe gets them. */
  List<Integer> required() {
    List<Integer> required = new ArrayList<>(keys);
    required.add(time);
    required.addAll(targets);
    required.addAll(covariates);
    required.addAll(labels);
    return required;
  }

  DescribedSchema result(Job job) {
    DescribedSchema.Builder builder = DescribedSchema.builder();
    keys.forEach(key -> builder.addField(name(key), type(key)));
    builder.addField(name(time), Type.TIMESTAMP);
    if (job.backtest > 0) {
      builder.addField("origin", Type.TIMESTAMP);
    }
    for (int target : targets) {
      builder.addField(name(target), Type.DOUBLE);
      for (double level : job.quantiles) {
        builder.addField(name(target) + "_" + ArgumentText.quantileSuffix(level), Type.DOUBLE);
      }
      if (job.backtest > 0) {
        builder.addField(name(target) + "_actual", Type.DOUBLE);
      }
    }
    DescribedSchema schema = builder.addField("status", Type.STRING).build();
    Set<String> seen = new TreeSet<>(String.CASE_INSENSITIVE_ORDER);
    for (DescribedSchema.Field field : schema.getFields()) {
      String name = field.getName().orElse("");
      if (!seen.add(name)) {
        throw Refusal.ofArgument(
            "the result would have two columns named %s. Rename the one in data with AS.", name);
      }
    }
    return schema;
  }

  String name(int column) {
    return data.getFieldNames().get(column).orElse("");
  }

  private int findTime(String text) {
    List<String> names = ArgumentText.names("timecol", text);
    int column = find("timecol", names.size() == 1 ? names.get(0) : text);
    if (type(column) != Type.TIMESTAMP) {
      throw Refusal.ofArgument(
          "timecol must be a TIMESTAMP column, and %s is %s.", name(column), type(column));
    }
    return column;
  }

  private void findKeys() {
    if (!data.getPartitionBy().isEmpty()) {
      throw Refusal.ofArgument(
          "PARTITION BY would send one series at a time. Write %s in its place.",
          orderBy(referenced(data.getPartitionBy())));
    }
    List<Integer> order = referenced(data.getOrderBy());
    if (order.isEmpty()) {
      throw Refusal.ofArgument(
          "data needs an ORDER BY after its closing parenthesis, with the columns that tell series"
              + " apart and then the time, such as data => (SELECT ...) %s.",
          orderBy(where(this::isText)));
    }
    keys.addAll(order);
    keys.remove(Integer.valueOf(time));
    if (order.contains(time) && order.indexOf(time) != order.size() - 1) {
      throw Refusal.ofArgument("the time must come after the keys. Write %s.", orderBy(keys));
    }
  }

  private String orderBy(List<Integer> columns) {
    List<Integer> order = new ArrayList<>(columns);
    order.remove(Integer.valueOf(time));
    order.add(time);
    return "ORDER BY (" + listed(order) + ")";
  }

  /** IoTDB hands over a bare name without its quotes, and a qualified one as it was typed. */
  private List<Integer> referenced(List<String> references) {
    return references.stream()
        .map(text -> named(text).isEmpty() ? ArgumentText.lastPart(text) : text)
        .map(name -> find("ORDER BY", name))
        .distinct()
        .collect(Collectors.toList());
  }

  private void assign(List<Integer> role, String argument, String text, boolean takesBoolean) {
    for (String name : ArgumentText.names(argument, text)) {
      int column = find(argument, name);
      if (!isFree(column)) {
        throw Refusal.ofArgument(
            "%s names %s, which is already in use. A column is a key in ORDER BY, the time,"
                + " a target or a covariate, and only once.",
            argument, name);
      }
      if (!isNumeric(column) && !(takesBoolean && type(column) == Type.BOOLEAN)) {
        throw Refusal.ofArgument(
            "%s must be numeric%s columns, and %s is %s.",
            argument, takesBoolean ? " or boolean" : "", name, type(column));
      }
      role.add(column);
    }
  }

  private int find(String argument, String name) {
    List<Integer> found = named(name);
    if (found.isEmpty()) {
      throw Refusal.ofArgument(
          "%s names '%s', which is not a column of data. It has %s.",
          argument, name, listed(where(column -> true)));
    }
    if (found.size() > 1) {
      throw Refusal.ofArgument("data has two columns named %s. Rename one with AS.", name);
    }
    return found.get(0);
  }

  private List<Integer> named(String name) {
    return where(column -> !name.isEmpty() && name(column).equalsIgnoreCase(name));
  }

  private List<Integer> where(IntPredicate test) {
    return IntStream.range(0, data.size()).filter(test).boxed().collect(Collectors.toList());
  }

  /** As they would be typed. */
  private String listed(List<Integer> columns) {
    return columns.stream()
        .map(this::name)
        .filter(name -> !name.isEmpty())
        .map(name -> name.matches("[A-Za-z_]\\w*") ? name : '"' + name.replace("\"", "\"\"") + '"')
        .collect(Collectors.joining(", "));
  }

  private boolean isFree(int column) {
    return !required().contains(column);
  }

  private boolean isNumeric(int column) {
    return Type.numericTypes().contains(type(column));
  }

  private boolean isText(int column) {
    return Arrays.asList(Type.STRING, Type.TEXT).contains(type(column));
  }

  private Type type(int column) {
    return data.getFieldTypes().get(column);
  }
}
