package ainodebatching.fleet;

import java.util.Locale;
import org.apache.iotdb.commons.exception.IoTDBRuntimeException;
import org.apache.iotdb.rpc.TSStatusCode;

/** Fails the statement. IoTDB shows this kind with its own code, and a UDFException as 301. */
final class Refusal extends IoTDBRuntimeException {
  private static final long serialVersionUID = 1L;
  private static final int INFERENCE_ERROR = 1599;

  // It takes no cause, because IoTDB would show the cause's message in place of ours.
  Refusal(int code, String message) {
    super("fleet_forecast: " + message, code, true);
  }

  static Refusal ofArgument(String format, Object... values) {
    return new Refusal(
        TSStatusCode.SEMANTIC_ERROR.getStatusCode(), String.format(Locale.ROOT, format, values));
  }

  static Refusal ofRun(String format, Object... values) {
    return new Refusal(INFERENCE_ERROR, String.format(Locale.ROOT, format, values));
  }
}
