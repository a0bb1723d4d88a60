"""Core AI, Apple's format from iOS 27: .aimodel folders, written and run through coreai-core's public API."""
