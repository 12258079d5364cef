"""What client and service both speak: regions, schemas, messages and errors."""
