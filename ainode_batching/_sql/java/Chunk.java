package ainodebatching.fleet;

import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Future;

/** Whole series that go to the node in one request. */
final class Chunk {
  private static final long CANCEL_CHECK_MS = 200;

  final List<Series> series = new ArrayList<>();
  long rows;
  long bytes;

  /** Rows in and out, which is roughly what the node's time depends on. */
  long work;

  long resultBytes;

  /** From sending to the answer. Valid once await has returned. */
  long latencyNanos;

  private Future<?> answer;

  void send(AINode node) {
    answer =
        AINode.inBackground(
            () -> {
              long start = System.nanoTime();
              node.run(series);
              return latencyNanos = System.nanoTime() - start;
            });
  }

  void await(Statement statement) {
    while (!AINode.await(answer, CANCEL_CHECK_MS)) {
      statement.checkRunning();
    }
  }
}
