package ainodebatching.fleet;

import java.time.ZoneId;
import java.time.ZoneOffset;
import java.util.ArrayList;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import org.apache.iotdb.db.protocol.session.IClientSession;
import org.apache.iotdb.db.protocol.session.SessionManager;
import org.apache.iotdb.udf.api.relational.table.MapTableFunctionHandle;

/**
 * What one statement asks for. It travels from planning to execution in IoTDB's own handle class,
 * because the two may be on different DataNodes, or under different class loaders.
 */
final class Job {
  static final String MODEL_ID = "MODEL_ID";
  static final String TARGETS = "TARGETS";
  static final String COVARIATES = "COVARIATES";
  static final String OUTPUT_LENGTH = "OUTPUT_LENGTH";
  static final String QUANTILES = "QUANTILES";
  static final String OUTPUT_INTERVAL = "OUTPUT_INTERVAL";
  static final String OUTPUT_START_TIME = "OUTPUT_START_TIME";
  static final String BACKTEST = "BACKTEST";
  static final String TIMECOL = "TIMECOL";
  static final String MODEL_OPTIONS = "MODEL_OPTIONS";

  private static final String ZONE = "zone";
  private static final String KEY_COUNT = "keys";
  private static final String TARGET_COUNT = "targets";
  private static final String COVARIATE_COUNT = "covariates";
  private static final String LABEL = "label ";

  final String modelId;
  final int horizon;
  final double[] quantiles;
  final long interval;
  final long startTime;
  final int backtest;
  final Map<String, String> options;
  final String zone;
  final int keys;
  final int targets;
  final int covariates;
  final List<String> labels = new ArrayList<>();

  Job(MapTableFunctionHandle handle) {
    modelId = ((String) handle.getProperty(MODEL_ID)).trim();
    horizon = count(handle, OUTPUT_LENGTH, 1);
    quantiles = ArgumentText.quantiles((String) handle.getProperty(QUANTILES));
    interval = (Long) handle.getProperty(OUTPUT_INTERVAL);
    startTime = (Long) handle.getProperty(OUTPUT_START_TIME);
    backtest = count(handle, BACKTEST, 0);
    options = ArgumentText.options((String) handle.getProperty(MODEL_OPTIONS));
    zone = (String) handle.getProperty(ZONE);
    keys = (Integer) handle.getProperty(KEY_COUNT);
    targets = (Integer) handle.getProperty(TARGET_COUNT);
    covariates = (Integer) handle.getProperty(COVARIATE_COUNT);
    while (handle.getProperty(LABEL + labels.size()) != null) {
      labels.add((String) handle.getProperty(LABEL + labels.size()));
    }
    if (interval < 0) {
      throw Refusal.ofArgument("output_interval must be a positive duration, such as 15m or 1d.");
    }
  }

  /** Adds what only planning knows to a handle that holds the scalar arguments. */
  static Job plan(MapTableFunctionHandle handle, Columns columns) {
    handle.addProperty(ZONE, sessionZone());
    handle.addProperty(KEY_COUNT, columns.keys.size());
    handle.addProperty(TARGET_COUNT, columns.targets.size());
    handle.addProperty(COVARIATE_COUNT, columns.covariates.size());
    for (int n = 0; n < columns.labels.size(); n++) {
      handle.addProperty(LABEL + n, columns.name(columns.labels.get(n)));
    }
    return new Job(handle);
  }

  int inputColumns() {
    return targets + covariates;
  }

  int replyColumns() {
    return targets * (1 + quantiles.length + (backtest > 0 ? 1 : 0));
  }

  /** The time, and in a backtest the origin. */
  int timeColumns() {
    return backtest > 0 ? 2 : 1;
  }

  /** The most rows that one series gives. */
  long forecastRows() {
    return (long) horizon * Math.max(1, backtest);
  }

  /** The node knows the upper limits, and states them. */
  private static int count(MapTableFunctionHandle handle, String argument, int lowest) {
    long value = (Long) handle.getProperty(argument);
    if (value < lowest || value > Integer.MAX_VALUE) {
      throw Refusal.ofArgument(
          "%s must be a small whole number from %d up, not %d.",
          argument.toLowerCase(Locale.ROOT), lowest, value);
    }
    return (int) value;
  }

  private static String sessionZone() {
    IClientSession session = SessionManager.getInstance().getCurrSession();
    boolean known = session != null && session.getZoneId() != null;
    // Java's own spellings of an offset, such as GMT+8, become +08:00.
    ZoneId zone = (known ? session.getZoneId() : ZoneId.systemDefault()).normalized();
    return zone.equals(ZoneOffset.UTC) ? "" : zone.getId();
  }
}
