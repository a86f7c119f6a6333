package ropeway.baseline;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.fasterxml.jackson.databind.ObjectReader;
import com.mongodb.ConnectionString;
import com.mongodb.client.MongoClient;
import com.mongodb.client.MongoClients;
import com.mongodb.client.MongoCollection;
import com.mongodb.client.model.InsertManyOptions;
import java.io.IOException;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Date;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicReference;
import java.util.stream.Stream;
import org.apache.kafka.clients.consumer.Consumer;
import org.apache.kafka.clients.consumer.ConsumerConfig;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.clients.consumer.ConsumerRecords;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.bson.Document;

/**
 * The usual hand-written consumer. One consumer polls, each partition's records go to one of N single-thread executors,
 * and offsets are committed once the whole poll is stored. A crash stores the last poll twice.
 *
 * <p>Arguments: brokers, topic, group, MongoDB URL, collection, threads, records in a poll. It runs until it is killed.
 */
public final class LatchConsumer {
    private static final ObjectReader JSON = new ObjectMapper().readerFor(Document.class);
    private static final InsertManyOptions UNORDERED = new InsertManyOptions().ordered(false);

    private final MongoCollection<Document> collection;
    private final List<ExecutorService> executors;

    private LatchConsumer(MongoCollection<Document> collection, int threads) {
        this.collection = collection;
        this.executors = Stream.generate(Executors::newSingleThreadExecutor).limit(threads).toList();
    }

    public static void main(String[] arguments) throws InterruptedException {
        Map<String, Object> settings = Map.of(
                ConsumerConfig.BOOTSTRAP_SERVERS_CONFIG, arguments[0],
                ConsumerConfig.GROUP_ID_CONFIG, arguments[2],
                ConsumerConfig.MAX_POLL_RECORDS_CONFIG, arguments[6],
                ConsumerConfig.ENABLE_AUTO_COMMIT_CONFIG, false,
                ConsumerConfig.AUTO_OFFSET_RESET_CONFIG, "earliest");
        var url = new ConnectionString(arguments[3]);
        try (MongoClient mongo = MongoClients.create(url);
                var consumer = new KafkaConsumer<>(settings, new StringDeserializer(), new ByteArrayDeserializer())) {
            consumer.subscribe(List.of(arguments[1]));
            var collection = mongo.getDatabase(url.getDatabase()).getCollection(arguments[4]);
            new LatchConsumer(collection, Integer.parseInt(arguments[5])).run(consumer);
        }
    }

    private void run(Consumer<String, byte[]> consumer) throws InterruptedException {
        try {
            while (true) {
                ConsumerRecords<String, byte[]> records = consumer.poll(Duration.ofSeconds(1));
                if (!records.isEmpty()) {
                    store(records);
                    // The next poll need not wait for it: a later commit makes up for one that fails.
                    consumer.commitAsync();
                }
            }
        } finally {
            executors.forEach(ExecutorService::shutdownNow);
        }
    }

    private void store(ConsumerRecords<String, byte[]> records) throws InterruptedException {
        Map<Integer, List<ConsumerRecord<String, byte[]>>> shares = new HashMap<>();
        for (TopicPartition partition : records.partitions()) {
            shares.computeIfAbsent(partition.partition() % executors.size(), executor -> new ArrayList<>())
                    .addAll(records.records(partition));
        }
        var latch = new CountDownLatch(shares.size());
        var failure = new AtomicReference<Exception>();
        shares.forEach((executor, share) -> executors.get(executor).execute(() -> {
            try {
                insert(share);
            } catch (IOException | RuntimeException error) {
                failure.set(error);
            } finally {
                latch.countDown();
            }
        }));
        latch.await();
        if (failure.get() != null) {
            throw new IllegalStateException("a poll was not stored", failure.get());
        }
    }

    private void insert(List<ConsumerRecord<String, byte[]>> records) throws IOException {
        List<Document> readings = new ArrayList<>(records.size());
        for (ConsumerRecord<String, byte[]> record : records) {
            Document reading = JSON.readValue(record.value());
            readings.add(reading.append("time", new Date((Long) reading.remove("ts"))).append("device", record.key()));
        }
        collection.insertMany(readings, UNORDERED);
    }
}
