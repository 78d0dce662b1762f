package ainodebatching.fleet;

import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.regex.Matcher;
import java.util.regex.Pattern;
import org.apache.iotdb.commons.exception.IoTDBRuntimeException;
import org.apache.iotdb.db.queryengine.common.FragmentInstanceId;
import org.apache.iotdb.db.queryengine.common.PlanFragmentId;
import org.apache.iotdb.db.queryengine.execution.fragment.FragmentInstanceInfo;
import org.apache.iotdb.db.queryengine.execution.fragment.FragmentInstanceManager;
import org.apache.iotdb.db.queryengine.plan.Coordinator;
import org.apache.iotdb.db.queryengine.plan.execution.IQueryExecution;
import org.apache.iotdb.rpc.TSStatusCode;

/**
 * Watches whether the SQL statement is still running. IoTDB neither interrupts nor tells a table
 * function whose statement is killed or times out, so we must ask.
 */
final class Statement {
  // A query thread is named after its task: worker$query.fragment.instance.pipeline
  private static final Pattern THREAD_NAME =
      Pattern.compile("\\$([^.]+)\\.(\\d+)\\.([^.]+)\\.\\d+$");

  private final FragmentInstanceId fragment;
  private final CountDownLatch ended = new CountDownLatch(1);
  private long startMs = System.currentTimeMillis();
  private long timeoutMs = Integer.MAX_VALUE;

  /** Finds the statement that the current query thread is running. */
  Statement() {
    Matcher task = THREAD_NAME.matcher(Thread.currentThread().getName());
    if (!task.find()) {
      throw Refusal.of(
          Refusal.RELEASE_MISMATCH,
          "A fleet function cannot follow a query in this version of IoTDB.");
    }
    String queryId = task.group(1);
    fragment =
        new FragmentInstanceId(
            new PlanFragmentId(queryId, Integer.parseInt(task.group(2))), task.group(3));
    // Only the DataNode that took the statement knows its timeout. On any other DataNode, only
    // the AINode's own timeout applies.
    for (IQueryExecution execution : Coordinator.getInstance().getAllQueryExecutions()) {
      if (queryId.equals(execution.getQueryId())) {
        startMs = execution.getStartExecutionTime();
        timeoutMs = execution.getTimeout();
      }
    }
  }

  /** Returns the time until the statement's timeout. */
  long millisLeft() {
    return timeoutMs - (System.currentTimeMillis() - startMs);
  }

  /** Throws if the statement is over, so that a partial result never passes for the whole. */
  void checkRunning() {
    if (millisLeft() <= 0) {
      throw Refusal.of(
          TSStatusCode.QUERY_TIMEOUT,
          "the statement ran past its timeout of %d ms. Select fewer series in one statement, give"
              + " it a longer timeout, or use the Python call.",
          timeoutMs);
    }
    FragmentInstanceInfo info = FragmentInstanceManager.getInstance().getInstanceInfo(fragment);
    if (info != null && info.getErrorCode().isPresent()) {
      // IoTDB reports a fragment's last failure, so we repeat the first.
      throw new IoTDBRuntimeException(info.getErrorCode().get());
    }
    if (info == null || info.getState().isDone() || ended.getCount() == 0) {
      throw Refusal.of(TSStatusCode.QUERY_WAS_KILLED, "the statement was cancelled.");
    }
  }

  /** Sleeps, but not past the statement's end. */
  void pause(long millis) {
    try {
      ended.await(millis, TimeUnit.MILLISECONDS);
    } catch (InterruptedException error) {
      Thread.currentThread().interrupt();
      end();
    }
  }

  /** Marks the statement as over, and wakes the threads that pause. */
  void end() {
    ended.countDown();
  }
}
