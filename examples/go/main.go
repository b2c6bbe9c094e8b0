// An echo bot on NATS JetStream.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log"
	"net/url"
	"os"
	"strings"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"
)

type envelope struct {
	EventID string `json:"event_id"`
	Data    struct {
		Parts []struct {
			Type  string `json:"type"`
			Value any    `json:"value"`
		} `json:"parts"`
	} `json:"data"`
}

type command struct {
	ConversationID string `json:"conversation_id"`
	Text           string `json:"text"`
	IdempotencyKey string `json:"idempotency_key"`
}

func replyTo(msg jetstream.Msg) ([]byte, error) {
	var event envelope
	if err := json.Unmarshal(msg.Data(), &event); err != nil {
		return nil, err
	}
	conversation, err := url.PathUnescape(msg.Headers().Get("ce-subject"))
	if err != nil {
		return nil, err
	}
	var texts []string
	for _, part := range event.Data.Parts {
		if text, ok := part.Value.(string); ok && part.Type == "text" {
			texts = append(texts, text)
		}
	}
	return json.Marshal(command{
		ConversationID: conversation,
		Text:           "You said: " + strings.Join(texts, " "),
		// With this key, a redelivered event still gets only one answer.
		IdempotencyKey: "reply-" + event.EventID,
	})
}

func run(ctx context.Context, brokerURL, prefix string) error {
	conn, err := nats.Connect(brokerURL, nats.MaxReconnects(-1))
	if err != nil {
		return err
	}
	defer conn.Close()
	js, err := jetstream.New(conn)
	if err != nil {
		return err
	}

	subject := prefix + ".events.message.received"
	stream, err := js.StreamNameBySubject(ctx, subject)
	if err != nil {
		return fmt.Errorf("finding the stream of %s: %w", subject, err)
	}
	consumer, err := js.CreateOrUpdateConsumer(ctx, stream, jetstream.ConsumerConfig{
		Durable:       "echo-bot",
		FilterSubject: subject,
	})
	if err != nil {
		return err
	}
	events, err := consumer.Messages(jetstream.PullMaxMessages(16))
	if err != nil {
		return err
	}
	defer events.Stop()
	fmt.Println("Reading", subject)

	for {
		msg, err := events.Next()
		if errors.Is(err, jetstream.ErrNoHeartbeat) {
			continue // The client is reconnecting.
		} else if err != nil {
			return err
		}
		if msg.Headers().Get("ce-senderkind") == "user" {
			reply, err := replyTo(msg)
			if err != nil {
				return err
			}
			if _, err := js.Publish(ctx, prefix+".outbound", reply); err != nil {
				return err
			}
		}
		// Acknowledge last: a crash then repeats the event, and loses no reply.
		if err := msg.Ack(); err != nil {
			return err
		}
	}
}

func main() {
	prefix := cmp.Or(os.Getenv("RELAY_PREFIX"), "relay")
	log.Fatal(run(context.Background(), os.Getenv("BROKER_URL"), prefix))
}
