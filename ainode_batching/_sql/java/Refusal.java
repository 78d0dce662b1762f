package ainodebatching.fleet;

import java.util.Locale;
import org.apache.iotdb.commons.exception.IoTDBRuntimeException;
import org.apache.iotdb.rpc.TSStatusCode;

/** Fails the statement. IoTDB shows this kind with its own code, and a UDFException as 301. */
final class Refusal extends IoTDBRuntimeException {
  private static final long serialVersionUID = 1L;

  // Programs decide by these codes, never by a message. They are those of api/errors.py.
  static final int DAMAGED_FRAME = 1525;
  static final int STATEMENT_TOO_LARGE = 1526;
  static final int SERIES_FAILED = 1527;
  static final int RELEASE_MISMATCH = 1528;
  static final int INFERENCE_ERROR = 1599;

  // It takes no cause, because IoTDB would show the cause's message in place of ours.
  Refusal(int code, String message) {
    super(message, code, true);
  }

  /** Returns this refusal with the function's name in front, as the user sees it. */
  Refusal in(String function) {
    return new Refusal(getErrorCode(), function + ": " + getMessage());
  }

  /** Returns a refusal with one of IoTDB's codes and a formatted message. */
  static Refusal of(TSStatusCode code, String format, Object... values) {
    return of(code.getStatusCode(), format, values);
  }

  /** Returns a refusal with this code and a formatted message. */
  static Refusal of(int code, String format, Object... values) {
    return new Refusal(code, String.format(Locale.ROOT, format, values));
  }
}
