import com.rabbitmq.client.*;
import java.math.BigDecimal;
import java.nio.charset.StandardCharsets;
import java.util.*;

/** A Java service's side of the wire. `send` publishes one message; `read` prints one from each queue. */
public class Peer {
    public static void main(String[] args) throws Exception {
        ConnectionFactory factory = new ConnectionFactory();
        factory.setUri(args[0]);
        try (Connection connection = factory.newConnection()) {
            Channel channel = connection.createChannel();
            if (args[1].equals("send")) {
                send(channel, args[2]);
            } else {
                for (String queue : Arrays.copyOfRange(args, 2, args.length)) {
                    read(channel, queue);
                }
            }
        }
    }

    static void send(Channel channel, String exchange) throws Exception {
        Map<String, Object> headers = new HashMap<>();
        headers.put("string", "caf\u00e9");
        headers.put("boolean", true);
        headers.put("byte", (byte) -1);
        headers.put("short", (short) 2);
        headers.put("int", 3);
        headers.put("long", 4L);
        headers.put("float", 0.5f);
        headers.put("double", 0.25);
        headers.put("decimal", new BigDecimal("1.50"));
        headers.put("date", new Date(1_700_000_000_000L));
        headers.put("bytes", new byte[] {104, 105});
        headers.put("list", List.of(1L, "a"));
        headers.put("map", Map.of("n", 5L));
        var properties = new AMQP.BasicProperties.Builder().contentType("application/json").headers(headers).build();
        channel.confirmSelect();
        channel.basicPublish(exchange, "k", properties, "{\"name\": \"\u00e9\"}".getBytes(StandardCharsets.UTF_8));
        channel.waitForConfirmsOrDie();
    }

    static void read(Channel channel, String queue) {
        try {
            GetResponse message = channel.basicGet(queue, true);
            var out = new java.io.PrintStream(System.out, true, StandardCharsets.UTF_8);
            out.println(queue + "\tbody\t" + new String(message.getBody(), StandardCharsets.UTF_8));
            message.getProps().getHeaders().forEach((name, value) -> out.println(queue + "\t" + name + "\t" + show(value)));
        } catch (java.io.IOException error) {
            throw new RuntimeException(error);
        }
    }

    static String show(Object value) {
        // Spring AMQP turns a LongString into a String only up to 1024 bytes, and hands a longer one on as it is.
        if (value instanceof LongString text) {
            return text.length() <= 1024 ? "String " + text.toString().replace("\n", " ") : "LongString";
        }
        if (value instanceof List<?> items) {
            return items.stream().map(Peer::show).toList().toString();
        }
        if (value instanceof Map<?, ?> entries) {
            return entries.entrySet().stream().map(entry -> entry.getKey() + "=" + show(entry.getValue())).toList().toString();
        }
        Object shown = value instanceof byte[] bytes ? Arrays.toString(bytes) : value instanceof Date date ? date.getTime() : value;
        return value.getClass().getSimpleName() + " " + shown;
    }
}
