package ainodebatching.fleet;

import java.io.File;
import java.io.IOException;
import java.net.URISyntaxException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import org.apache.iotdb.udf.api.relational.TableFunction;
import org.apache.iotdb.udf.api.relational.table.MapTableFunctionHandle;
import org.apache.iotdb.udf.api.relational.table.TableFunctionAnalysis;
import org.apache.iotdb.udf.api.relational.table.TableFunctionHandle;
import org.apache.iotdb.udf.api.relational.table.TableFunctionProcessorProvider;
import org.apache.iotdb.udf.api.relational.table.argument.Argument;
import org.apache.iotdb.udf.api.relational.table.argument.DescribedSchema;
import org.apache.iotdb.udf.api.relational.table.argument.ScalarArgument;
import org.apache.iotdb.udf.api.relational.table.argument.TableArgument;
import org.apache.iotdb.udf.api.relational.table.processor.TableFunctionDataProcessor;
import org.apache.iotdb.udf.api.relational.table.specification.ParameterSpecification;
import org.apache.iotdb.udf.api.relational.table.specification.ScalarParameterSpecification;
import org.apache.iotdb.udf.api.relational.table.specification.TableParameterSpecification;
import org.apache.iotdb.udf.api.type.Type;

/**
 * A table function that sends ordered rows to one of the node's fleet functions.
 *
 * <p>install-sql writes a subclass for each function, which gives only its name and parameters.
 * {@link #analyze} asks the node for the call's {@link Layout}, and {@link SeriesReader} gets the
 * rows.
 */
public abstract class FleetFunction implements TableFunction {
  private static final String DATA = "DATA";
  private static final String INVOCATION = "invocation";
  private static final String LAYOUT = "layout";
  private static final String COVARIATE_DATA = "covariate_data";
  private static final String COVARIATE_ENDS = "covariate_ends";

  static {
    loadEveryClass();
  }

  private final String name;
  private final ScalarParameterSpecification[] parameters;

  FleetFunction(String name, ScalarParameterSpecification... parameters) {
    this.name = name;
    this.parameters = parameters;
  }

  /** Declares a parameter. An optional one needs a default, so it gets one for "not given". */
  static ScalarParameterSpecification parameter(String name, Type type, boolean required) {
    ScalarParameterSpecification.Builder builder =
        ScalarParameterSpecification.builder().name(name.toUpperCase(Locale.ROOT)).type(type);
    return (required ? builder : builder.defaultValue(notGiven(type))).build();
  }

  @Override
  public List<ParameterSpecification> getArgumentsSpecifications() {
    List<ParameterSpecification> specifications = new ArrayList<>();
    specifications.add(TableParameterSpecification.builder().name(DATA).setSemantics().build());
    Collections.addAll(specifications, parameters);
    return specifications;
  }

  @Override
  public TableFunctionAnalysis analyze(Map<String, Argument> arguments) {
    TableArgument data = (TableArgument) arguments.get(DATA);
    Map<String, String> givenArguments = readGivenArguments(arguments);
    String covariateSql = givenArguments.remove(COVARIATE_DATA);
    String covariateEnds = givenArguments.remove(COVARIATE_ENDS);
    Invocation invocation = new Invocation(name, givenArguments, data);
    MapTableFunctionHandle handle = new Handle();
    Layout layout;
    try {
      layout =
          covariateSql == null
              ? checkedLayout(invocation)
              : layoutWithCovariates(invocation, covariateSql, covariateEnds, handle);
    } catch (Refusal refusal) {
      throw refusal.in(name);
    }
    DescribedSchema schema = resultSchema(data, layout);
    handle.addProperty(INVOCATION, Frame.JSON.toJson(invocation));
    handle.addProperty(LAYOUT, Frame.JSON.toJson(layout));
    return TableFunctionAnalysis.builder()
        .properColumnSchema(schema)
        .requiredColumns(DATA, layout.required())
        .requireRecordSnapshot(false)
        .handle(handle)
        .build();
  }

  @Override
  public TableFunctionHandle createTableFunctionHandle() {
    return new MapTableFunctionHandle();
  }

  @Override
  public TableFunctionProcessorProvider getProcessorProvider(TableFunctionHandle handle) {
    MapTableFunctionHandle properties = (MapTableFunctionHandle) handle;
    Invocation invocation =
        Frame.JSON.fromJson((String) properties.getProperty(INVOCATION), Invocation.class);
    Layout layout = Frame.JSON.fromJson((String) properties.getProperty(LAYOUT), Layout.class);
    return new TableFunctionProcessorProvider() {
      @Override
      public TableFunctionDataProcessor getDataProcessor() {
        return new SeriesReader(invocation, layout, properties);
      }
    };
  }

  /** Returns the result's columns: the keys, and then the function's outputs. */
  private static DescribedSchema resultSchema(TableArgument data, Layout layout) {
    DescribedSchema.Builder schema = DescribedSchema.builder();
    for (int key : layout.keys) {
      schema.addField(data.getFieldNames().get(key), data.getFieldTypes().get(key));
    }
    Type[] types = layout.outputTypes();
    for (int index = 0; index < types.length; index++) {
      schema.addField(layout.outputs[index][0], types[index]);
    }
    return schema.build();
  }

  private static Layout checkedLayout(Invocation invocation) {
    Layout layout = AINode.layout(invocation);
    new Limits(invocation, layout).checkOneResultFits();
    return layout;
  }

  /**
   * Returns the layout, and stores the rows of the query in covariate_data in the handle.
   *
   * @param ends the last time of each covariate as JSON, or null to take it from the rows. The
   *     command `run` gives it, since each of its statements reads only some of the rows.
   */
  private static Layout layoutWithCovariates(
      Invocation invocation, String sql, String ends, MapTableFunctionHandle handle) {
    try (CovariateQuery query = new CovariateQuery()) {
      query.start(sql);
      invocation.covariateColumns = query.columns();
      Layout layout = checkedLayout(invocation);
      CovariateRows rows = new CovariateRows(layout.covariateData, new Limits(invocation, layout));
      rows.read(query);
      rows.storeIn(handle);
      invocation.covariateEnds =
          ends == null ? rows.lastTimes : Frame.JSON.fromJson(ends, Long[].class);
      return layout;
    }
  }

  /** Returns the arguments that the statement gives, as text, by their lower-case names. */
  private Map<String, String> readGivenArguments(Map<String, Argument> arguments) {
    Map<String, String> givenArguments = new HashMap<>();
    for (ScalarParameterSpecification parameter : parameters) {
      Object value = ((ScalarArgument) arguments.get(parameter.getName())).getValue();
      if (parameter.isRequired() || !value.equals(notGiven(parameter.getType()))) {
        givenArguments.put(parameter.getName().toLowerCase(Locale.ROOT), value.toString());
      }
    }
    return givenArguments;
  }

  private static Object notGiven(Type type) {
    switch (type) {
      case STRING:
        return "";
      case BOOLEAN:
        return false;
      case DOUBLE:
        return Double.NaN;
      default:
        return Long.MIN_VALUE;
    }
  }

  /**
   * Carries the call to where it runs. It is read back as IoTDB's own class, since that may be on
   * another DataNode, or under another class loader.
   */
  private static final class Handle extends MapTableFunctionHandle {
    /** EXPLAIN prints this, so it leaves out the covariates' rows. */
    @Override
    public String toString() {
      return String.valueOf(getProperty(INVOCATION));
    }
  }

  /** Loads all classes of our jar now, since any later CREATE FUNCTION closes our class loader. */
  private static void loadEveryClass() {
    Class<?> anchor = FleetFunction.class;
    try (JarFile jar =
        new JarFile(new File(anchor.getProtectionDomain().getCodeSource().getLocation().toURI()))) {
      for (JarEntry entry : Collections.list(jar.entries())) {
        if (entry.getName().endsWith(".class")) {
          String name = entry.getName().replaceFirst("\\.class$", "").replace('/', '.');
          Class.forName(name, false, anchor.getClassLoader());
        }
      }
    } catch (IOException | URISyntaxException | ClassNotFoundException error) {
      throw new IllegalStateException("A fleet function cannot read its own jar", error);
    }
  }
}
