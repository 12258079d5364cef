"""What client and service both speak: regions, schemas, requests and errors."""
