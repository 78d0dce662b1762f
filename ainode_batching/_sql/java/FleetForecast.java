package ainodebatching.fleet;

import java.io.File;
import java.io.IOException;
import java.net.URISyntaxException;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.Map;
import java.util.jar.JarEntry;
import java.util.jar.JarFile;
import org.apache.iotdb.udf.api.relational.TableFunction;
import org.apache.iotdb.udf.api.relational.table.MapTableFunctionHandle;
import org.apache.iotdb.udf.api.relational.table.TableFunctionAnalysis;
import org.apache.iotdb.udf.api.relational.table.TableFunctionHandle;
import org.apache.iotdb.udf.api.relational.table.TableFunctionProcessorProvider;
import org.apache.iotdb.udf.api.relational.table.argument.Argument;
import org.apache.iotdb.udf.api.relational.table.argument.ScalarArgument;
import org.apache.iotdb.udf.api.relational.table.argument.TableArgument;
import org.apache.iotdb.udf.api.relational.table.processor.TableFunctionDataProcessor;
import org.apache.iotdb.udf.api.relational.table.specification.ParameterSpecification;
import org.apache.iotdb.udf.api.relational.table.specification.ScalarParameterSpecification;
import org.apache.iotdb.udf.api.relational.table.specification.TableParameterSpecification;
import org.apache.iotdb.udf.api.type.Type;

/** The table function fleet_forecast: a pipe from ordered rows to the node's fleet call. */
public final class FleetForecast implements TableFunction {
  private static final String DATA = "DATA";

  static {
    loadEveryClass();
  }

  @Override
  public List<ParameterSpecification> getArgumentsSpecifications() {
    return Arrays.asList(
        TableParameterSpecification.builder().name(DATA).setSemantics().build(),
        ScalarParameterSpecification.builder().name(Job.MODEL_ID).type(Type.STRING).build(),
        optional(Job.TARGETS, Type.STRING, ""),
        optional(Job.COVARIATES, Type.STRING, ""),
        // As INT32, IoTDB would cut a large number to its low bits.
        optional(Job.OUTPUT_LENGTH, Type.INT64, 96L),
        optional(Job.QUANTILES, Type.STRING, ""),
        optional(Job.OUTPUT_INTERVAL, Type.INT64, 0L),
        optional(Job.OUTPUT_START_TIME, Type.TIMESTAMP, Long.MIN_VALUE),
        optional(Job.BACKTEST, Type.INT64, 0L),
        optional(Job.TIMECOL, Type.STRING, "time"),
        optional(Job.MODEL_OPTIONS, Type.STRING, ""));
  }

  @Override
  public TableFunctionAnalysis analyze(Map<String, Argument> arguments) {
    MapTableFunctionHandle handle = new MapTableFunctionHandle();
    arguments.forEach(
        (name, argument) -> {
          if (argument instanceof ScalarArgument) {
            handle.addProperty(name, ((ScalarArgument) argument).getValue());
          }
        });
    Columns columns = new Columns((TableArgument) arguments.get(DATA), handle);
    Job job = Job.plan(handle, columns);
    TableFunctionAnalysis analysis =
        TableFunctionAnalysis.builder()
            .properColumnSchema(columns.result(job))
            .requiredColumns(DATA, columns.required())
            .requireRecordSnapshot(false)
            .handle(handle)
            .build();
    Node.check(job);
    new Limits(job).checkOneForecastFits();
    return analysis;
  }

  @Override
  public TableFunctionHandle createTableFunctionHandle() {
    return new MapTableFunctionHandle();
  }

  @Override
  public TableFunctionProcessorProvider getProcessorProvider(TableFunctionHandle handle) {
    Job job = new Job((MapTableFunctionHandle) handle);
    return new TableFunctionProcessorProvider() {
      @Override
      public TableFunctionDataProcessor getDataProcessor() {
        return new Pipe(job);
      }
    };
  }

  private static ParameterSpecification optional(String name, Type type, Object value) {
    return ScalarParameterSpecification.builder().name(name).type(type).defaultValue(value).build();
  }

  /** Any later CREATE FUNCTION closes our class loader, so nothing may be left to load lazily. */
  private static void loadEveryClass() {
    Class<?> self = FleetForecast.class;
    try (JarFile jar =
        new JarFile(new File(self.getProtectionDomain().getCodeSource().getLocation().toURI()))) {
      for (JarEntry entry : Collections.list(jar.entries())) {
        if (entry.getName().endsWith(".class")) {
          String name = entry.getName().replaceFirst("\\.class$", "").replace('/', '.');
          Class.forName(name, false, self.getClassLoader());
        }
      }
    } catch (IOException | URISyntaxException | ClassNotFoundException error) {
      throw new IllegalStateException("fleet_forecast cannot read its own jar", error);
    }
  }
}
