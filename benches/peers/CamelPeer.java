import org.apache.camel.builder.RouteBuilder;
import org.apache.camel.component.platform.http.vertx.VertxPlatformHttpServer;
import org.apache.camel.component.platform.http.vertx.VertxPlatformHttpServerConfiguration;
import org.apache.camel.impl.DefaultCamelContext;

/** Apache Camel, answering each webhook after Kafka's receipt. It checks no signature. */
public final class CamelPeer extends RouteBuilder {
  @Override
  public void configure() {
    String brokers = System.getenv("BROKER_URL").replace("kafka://", "");
    from("platform-http:/webhooks/relay")
        .setHeader("CamelKafkaKey", header("webhook-id"))
        .removeHeaders("*", "CamelKafkaKey")
        .convertBodyTo(byte[].class)
        .to("kafka:" + System.getenv("EVENTS") + "?brokers=" + brokers
            + "&lingerMs=0&recordMetadata=false"
            + "&valueSerializer=org.apache.kafka.common.serialization.ByteArraySerializer")
        .setBody(constant(""));
  }

  public static void main(String[] arguments) throws Exception {
    VertxPlatformHttpServerConfiguration listener = new VertxPlatformHttpServerConfiguration();
    listener.setBindHost("127.0.0.1");
    listener.setBindPort(Integer.parseInt(System.getenv("PORT")));
    DefaultCamelContext context = new DefaultCamelContext();
    context.addService(new VertxPlatformHttpServer(listener));
    context.addRoutes(new CamelPeer());
    context.start();
    Thread.currentThread().join();
  }
}
