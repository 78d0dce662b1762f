package ainodebatching.fleet;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Future;
import java.util.stream.Collectors;

/** Whole series that go to the node in one request. */
final class Chunk {
  private static final long CANCEL_CHECK_MS = 200;

  final List<Series> series = new ArrayList<>();
  long rows;

  /** Rows in and out, which is roughly what the node's time depends on. */
  long work;

  long forecastBytes;

  /** From sending to the answer. Valid once await has returned. */
  long latencyNanos;

  private Future<?> answer;

  void send(Job job, Statement statement) {
    List<Series> sound =
        series.stream().filter(each -> !each.failed()).collect(Collectors.toList());
    answer =
        Node.inBackground(
            () -> {
              long start = System.nanoTime();
              Node.forecast(job, sound, statement);
              latencyNanos = System.nanoTime() - start;
            });
  }

  void await(Statement statement) {
    while (!Node.await(answer, CANCEL_CHECK_MS)) {
      statement.checkRunning();
    }
  }
}
