package ropeway.baseline;

import com.mongodb.kafka.connect.sink.MongoSinkTopicConfig;
import com.mongodb.kafka.connect.sink.converter.SinkDocument;
import com.mongodb.kafka.connect.sink.processor.PostProcessor;
import org.apache.kafka.connect.sink.SinkRecord;
import org.bson.BsonDateTime;
import org.bson.BsonString;

/** Has MongoDB's sink connector store the same documents as the others: no stock step copies a key into the value. */
public final class ToReading extends PostProcessor {
    public ToReading(MongoSinkTopicConfig config) {
        super(config);
    }

    @Override
    public void process(SinkDocument document, SinkRecord record) {
        document.getValueDoc().ifPresent(reading -> reading
                .append("time", new BsonDateTime(reading.remove("ts").asInt64().getValue()))
                .append("device", new BsonString((String) record.key())));
    }
}
