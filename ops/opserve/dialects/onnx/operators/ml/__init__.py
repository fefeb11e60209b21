"""The domain `ai.onnx.ml`, into which scikit-learn, LightGBM and XGBoost are exported."""
