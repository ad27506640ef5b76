"""One Prefect task per stage, the stage store, and the connections to Ray and MLflow."""
