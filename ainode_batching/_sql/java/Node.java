package ainodebatching.fleet;

import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.regex.Pattern;
import org.apache.iotdb.ainode.rpc.thrift.TForecastReq;
import org.apache.iotdb.ainode.rpc.thrift.TForecastResp;
import org.apache.iotdb.common.rpc.thrift.TSStatus;
import org.apache.iotdb.commons.exception.IoTDBRuntimeException;
import org.apache.iotdb.commons.queryengine.plan.udf.TableUDFUtils;
import org.apache.iotdb.rpc.TSStatusCode;

/** Calls the AINode through IoTDB's own client, which brings the address, TLS and pooling. */
final class Node {
  private static final int OK = 200;
  private static final int UNKNOWN_MODEL = 1504;
  private static final int OVERLOADED = 1521;
  private static final int TIMED_OUT = 1522;
  private static final String INSTALL = "install-sql";
  private static final long CHECK_PATIENCE_S = 30;
  private static final long FIRST_PAUSE_MS = 100;
  private static final long LONGEST_PAUSE_MS = 1600;

  private Node() {}

  /** Has the node check the version, the model and the arguments, before any row is read. */
  static void check(Job job) {
    if (!await(inBackground(() -> askWithNoSeries(job)), CHECK_PATIENCE_S * 1000)) {
      throw unreachable("it did not answer in " + CHECK_PATIENCE_S + " s");
    }
  }

  /** Returns when every series has its forecast or its failure, or the statement is over. */
  static void forecast(Job job, List<Series> chunk, Statement statement) {
    long pauseMs = FIRST_PAUSE_MS;
    int timeouts = 0;
    while (!chunk.isEmpty()) {
      statement.checkRunning();
      Map<String, String> options = new HashMap<>(job.options);
      options.putIfAbsent("timeout_ms", Long.toString(Math.max(1, statement.millisLeft())));
      TForecastResp reply = call(Frame.VERSION, job, chunk, options);
      TSStatus status = reply.getStatus();
      if (status.getCode() == OK) {
        if (!read(reply, job, chunk)) {
          throw Refusal.ofRun("the AINode's reply is damaged.");
        }
        return;
      } else if (status.getCode() == OVERLOADED) {
        statement.pause(pauseMs);
        pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS);
      } else if (status.getCode() != TIMED_OUT) {
        throw new Refusal(status.getCode(), status.getMessage());
      } else if (chunk.size() > 1) {
        forecast(job, chunk.subList(0, chunk.size() / 2), statement);
        forecast(job, chunk.subList(chunk.size() / 2, chunk.size()), statement);
        return;
      } else if (++timeouts == 2) {
        // If it is the statement that has run out of time, the series is not to blame.
        statement.checkRunning();
        chunk.get(0).fail(status.getMessage());
        return;
      }
    }
  }

  /** IoTDB's client cannot be interrupted, so only a thread of our own may wait on it. */
  static Future<?> inBackground(Runnable work) {
    FutureTask<?> task = new FutureTask<>(work, null);
    Thread thread = new Thread(task, "fleet_forecast");
    thread.setDaemon(true);
    thread.start();
    return task;
  }

  /** Whether the work has ended. Throws what it threw. */
  static boolean await(Future<?> work, long millis) {
    try {
      work.get(millis, TimeUnit.MILLISECONDS);
      return true;
    } catch (TimeoutException error) {
      return false;
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
      throw Refusal.ofRun("the statement was interrupted.");
    } catch (ExecutionException error) {
      if (error.getCause() instanceof IoTDBRuntimeException) {
        throw (IoTDBRuntimeException) error.getCause();
      }
      throw new IllegalStateException(error.getCause());
    }
  }

  private static void askWithNoSeries(Job job) {
    List<Series> none = Collections.emptyList();
    TForecastResp reply = call(Frame.VERSION, job, none, job.options);
    TSStatus status = reply.getStatus();
    if (status.getCode() == OVERLOADED || (status.getCode() == OK && read(reply, job, none))) {
      return;
    }
    // Every AINode looks at the model first, so a refusal of that tells nothing about fleets.
    boolean ofModel = status.getCode() == UNKNOWN_MODEL || says(status, job.modelId);
    if (status.getCode() == OK || (!ofModel && !servesFleets(job))) {
      throw Refusal.ofRun(
          "this AINode does not serve fleets. It is stock AINode, or an older ainode-batching:"
              + " start it with `ainode-batching start` from the package that installed this"
              + " function. Its answer began: %.40s",
          status.isSetMessage() ? status.getMessage() : "a plain forecast");
    }
    throw new Refusal(status.getCode(), status.getMessage());
  }

  /** Only a node that knows the format answers a version that never was with that advice. */
  private static boolean servesFleets(Job job) {
    return says(call(0, job, Collections.emptyList(), job.options).getStatus(), INSTALL);
  }

  private static boolean says(TSStatus status, String word) {
    Pattern whole = Pattern.compile("\\b" + Pattern.quote(word) + "\\b");
    return status.isSetMessage() && whole.matcher(status.getMessage()).find();
  }

  private static boolean read(TForecastResp reply, Job job, List<Series> chunk) {
    return reply.getForecastResultSize() == 1
        && Frame.readReply(reply.getForecastResult().get(0), job, chunk);
  }

  private static TForecastResp call(
      int version, Job job, List<Series> chunk, Map<String, String> options) {
    TForecastReq request =
        new TForecastReq(job.modelId, Frame.request(version, job, chunk), job.horizon);
    try {
      return TableUDFUtils.getTableFunctionAINodeService().forecast(request.setOptions(options));
    } catch (IoTDBRuntimeException error) {
      throw unreachable(error.getMessage());
    }
  }

  private static Refusal unreachable(String detail) {
    return new Refusal(
        TSStatusCode.CAN_NOT_CONNECT_AINODE.getStatusCode(),
        "no AINode can be reached. Check SHOW AINODES, and run `ainode-batching start` if none is"
            + " running. ("
            + detail
            + ")");
  }
}
