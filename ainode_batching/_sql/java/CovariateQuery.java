package ainodebatching.fleet;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Optional;
import org.apache.iotdb.common.rpc.thrift.TSStatus;
import org.apache.iotdb.commons.exception.IoTDBException;
import org.apache.iotdb.commons.exception.IoTDBRuntimeException;
import org.apache.iotdb.commons.queryengine.plan.relational.sql.ast.Query;
import org.apache.iotdb.commons.queryengine.plan.relational.sql.parser.ParsingException;
import org.apache.iotdb.commons.schema.column.ColumnHeader;
import org.apache.iotdb.db.conf.IoTDBDescriptor;
import org.apache.iotdb.db.protocol.session.IClientSession;
import org.apache.iotdb.db.protocol.session.SessionManager;
import org.apache.iotdb.db.queryengine.plan.Coordinator;
import org.apache.iotdb.db.queryengine.plan.execution.IQueryExecution;
import org.apache.iotdb.db.queryengine.plan.planner.LocalExecutionPlanner;
import org.apache.iotdb.db.queryengine.plan.relational.sql.parser.SqlParser;
import org.apache.iotdb.rpc.TSStatusCode;
import org.apache.tsfile.block.column.Column;
import org.apache.tsfile.read.common.block.TsBlock;

/**
 * Runs the query in covariate_data as the caller, while IoTDB analyses the statement.
 *
 * <p>That is done on the caller's own thread, which has its session, and so its rights, database
 * and time zone. Later we are on a query thread, and waiting there for a query could deadlock.
 */
final class CovariateQuery implements AutoCloseable {
  private final long queryId = SessionManager.getInstance().requestQueryId();
  private IQueryExecution execution;

  /** Starts the query. Other kinds of statement are refused, so the argument cannot change data. */
  void start(String sql) {
    SessionManager sessions = SessionManager.getInstance();
    IClientSession session = sessions.getCurrSession();
    if (session == null) {
      throw Refusal.of(
          TSStatusCode.NO_PERMISSION,
          "covariate_data runs with the caller's rights, and this statement has no session.");
    }
    SqlParser parser = new SqlParser();
    Query query = parse(sql, parser, session);
    TSStatus status;
    try {
      status =
          Coordinator.getInstance()
              .executeForTableModel(
                  query,
                  parser,
                  session,
                  queryId,
                  sessions.getSessionInfoOfTableModel(session),
                  sql,
                  LocalExecutionPlanner.getInstance().metadata,
                  IoTDBDescriptor.getInstance().getConfig().getQueryTimeoutThreshold(),
                  /* userQuery= */ true,
                  /* debug= */ false)
              .status;
    } catch (IoTDBRuntimeException error) {
      throw failed(error.getErrorCode(), error.getMessage());
    }
    if (status.getCode() != TSStatusCode.SUCCESS_STATUS.getStatusCode()) {
      throw failed(status.getCode(), status.getMessage());
    }
    execution = Coordinator.getInstance().getQueryExecution(queryId);
  }

  /** Returns the name and the type of each column. */
  List<List<String>> columns() {
    List<List<String>> columns = new ArrayList<>();
    for (ColumnHeader column : execution.getDatasetHeader().getColumnHeaders()) {
      columns.add(Arrays.asList(column.getColumnName(), column.getColumnType().name()));
    }
    return columns;
  }

  /** Returns the next rows, in the order of {@link #columns}, or null at the end. */
  Column[] nextBlock() {
    Optional<TsBlock> block = Optional.empty();
    try {
      while (!block.isPresent() || block.get().isEmpty()) {
        if (!execution.hasNextResult()) {
          return null;
        }
        block = execution.getBatchResult();
      }
    } catch (IoTDBException error) {
      throw failed(error.getErrorCode(), error.getMessage());
    }
    List<Integer> positions = execution.getDatasetHeader().getColumnIndex2TsBlockColumnIndexList();
    return positions.stream().map(block.get()::getColumn).toArray(Column[]::new);
  }

  @Override
  public void close() {
    Coordinator.getInstance().cleanupQueryExecution(queryId);
  }

  private static Query parse(String sql, SqlParser parser, IClientSession session) {
    Object statement;
    try {
      statement = parser.createStatement(sql, session.getZoneId(), session);
    } catch (ParsingException error) {
      throw failed(TSStatusCode.SQL_PARSE_ERROR.getStatusCode(), error.getMessage());
    }
    if (!(statement instanceof Query)) {
      throw Refusal.of(
          TSStatusCode.SEMANTIC_ERROR,
          "covariate_data must be a query, such as 'SELECT time, site, temperature FROM weather',"
              + " and not another kind of statement.");
    }
    return (Query) statement;
  }

  private static Refusal failed(int code, String message) {
    return Refusal.of(code, "the query in covariate_data failed: %s", message);
  }
}
