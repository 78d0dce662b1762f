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
    super(message, code, true);
  }

  /** As the user sees it. */
  Refusal in(String function) {
    return new Refusal(getErrorCode(), function + ": " + getMessage());
  }

  static Refusal of(TSStatusCode code, String format, Object... values) {
    return new Refusal(code.getStatusCode(), String.format(Locale.ROOT, format, values));
  }

  static Refusal ofRun(String format, Object... values) {
    return new Refusal(INFERENCE_ERROR, String.format(Locale.ROOT, format, values));
  }
}
