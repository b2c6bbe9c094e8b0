import static java.nio.charset.StandardCharsets.UTF_8;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.time.Duration;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.concurrent.ExecutionException;
import java.util.stream.Collectors;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** An echo bot on Kafka. */
public final class EchoBot {
  private EchoBot() {}

  public static void main(String[] args) throws ExecutionException, InterruptedException {
    var url = Objects.requireNonNull(System.getenv("BROKER_URL"), "BROKER_URL is not set");
    var servers = url.replaceFirst("^kafka://", "");
    var prefix = System.getenv().getOrDefault("RELAY_PREFIX", "relay");
    Map<String, Object> producing = Map.of("bootstrap.servers", servers);
    Map<String, Object> consuming =
        Map.of(
            "bootstrap.servers", servers,
            "group.id", prefix + ".echo-bot",
            "auto.offset.reset", "earliest",
            "enable.auto.commit", false);

    try (var producer = new KafkaProducer<>(producing, new StringSerializer(), new StringSerializer());
        var consumer = new KafkaConsumer<>(consuming, new StringDeserializer(), new StringDeserializer())) {
      consumer.subscribe(List.of(prefix + ".events"));
      System.out.println("Reading " + prefix + ".events");

      while (true) {
        var events = consumer.poll(Duration.ofMinutes(1));
        for (var event : events) {
          if (header(event, "ce_type").equals("message.received")
              && header(event, "ce_senderkind").equals("user")) {
            producer.send(new ProducerRecord<>(prefix + ".outbound", replyTo(event))).get();
          }
        }
        // Commit last: a crash then repeats the events, and loses no reply.
        consumer.commitAsync();
      }
    }
  }

  private static String replyTo(ConsumerRecord<String, String> event) {
    var data = JsonParser.parseString(event.value()).getAsJsonObject().getAsJsonObject("data");
    var text =
        data.getAsJsonArray("parts").asList().stream()
            .map(JsonElement::getAsJsonObject)
            .filter(part -> part.get("type").getAsString().equals("text"))
            .map(part -> part.get("value").getAsString())
            .collect(Collectors.joining(" "));

    var command = new JsonObject();
    command.addProperty("conversation_id", header(event, "ce_subject"));
    command.addProperty("text", "You said: " + text);
    // With this key, a redelivered event still gets only one answer.
    command.addProperty("idempotency_key", "reply-" + header(event, "ce_id"));
    return command.toString();
  }

  private static String header(ConsumerRecord<String, String> event, String name) {
    var header = event.headers().lastHeader(name);
    return header == null ? "" : new String(header.value(), UTF_8);
  }
}
