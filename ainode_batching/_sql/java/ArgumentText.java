package ainodebatching.fleet;

import java.math.BigDecimal;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;

/** Reads the arguments that are lists inside a string. */
final class ArgumentText {
  private ArgumentText() {}

  /** Column names, each bare or in double quotes as in SQL. */
  static List<String> names(String argument, String text) {
    if (text.chars().filter(each -> each == '"').count() % 2 != 0) {
      throw Refusal.ofArgument("%s has a double quote that is not closed: '%s'.", argument, text);
    }
    List<String> names = new ArrayList<>();
    for (String item : split(text, ',')) {
      names.add(unquoted(item));
    }
    return names;
  }

  /** The column's own name in a reference such as r."my column". */
  static String lastPart(String reference) {
    List<String> parts = split(reference, '.');
    return parts.isEmpty() ? reference : unquoted(parts.get(parts.size() - 1));
  }

  /** In ascending order. */
  static double[] quantiles(String text) {
    TreeSet<Double> levels = new TreeSet<>();
    for (String item : split(text.trim().replaceFirst("^\\[(.*)]$", "$1"), ',')) {
      if (!levels.add(level(item))) {
        throw Refusal.ofArgument("quantiles has %s twice.", item);
      }
    }
    return levels.stream().mapToDouble(Double::doubleValue).toArray();
  }

  /** 0.1 gives p10, and 0.025 gives p2_5. */
  static String quantileSuffix(double level) {
    BigDecimal percent = BigDecimal.valueOf(level).movePointRight(2).stripTrailingZeros();
    return "p" + percent.toPlainString().replace('.', '_');
  }

  static Map<String, String> options(String text) {
    Map<String, String> options = new HashMap<>();
    for (String item : split(text, ',')) {
      String[] pair = item.split("=", 2);
      if (pair.length < 2 || pair[0].isEmpty() || pair[1].isEmpty()) {
        throw Refusal.ofArgument(
            "model_options must be name=value pairs with commas between them, not '%s'.", item);
      }
      if (options.put(pair[0].trim(), pair[1].trim()) != null) {
        throw Refusal.ofArgument("model_options has %s twice.", pair[0].trim());
      }
    }
    return options;
  }

  private static double level(String text) {
    double level;
    try {
      level = new BigDecimal(text).doubleValue();
    } catch (NumberFormatException error) {
      level = Double.NaN;
    }
    if (!(level > 0 && level < 1)) {
      throw Refusal.ofArgument(
          "quantiles must be levels between 0 and 1, such as '0.1,0.9', not '%s'.", text);
    }
    return level;
  }

  /** Cuts outside double quotes, trims, and drops empty items. */
  private static List<String> split(String text, char separator) {
    List<String> items = new ArrayList<>();
    boolean quoted = false;
    for (int start = 0, at = 0; at <= text.length(); at++) {
      if (at == text.length() || (text.charAt(at) == separator && !quoted)) {
        items.add(text.substring(start, at).trim());
        start = at + 1;
      } else if (text.charAt(at) == '"') {
        quoted = !quoted;
      }
    }
    items.removeIf(String::isEmpty);
    return items;
  }

  private static String unquoted(String name) {
    boolean quoted = name.length() > 1 && name.startsWith("\"") && name.endsWith("\"");
    return quoted ? name.substring(1, name.length() - 1).replace("\"\"", "\"") : name;
  }
}
