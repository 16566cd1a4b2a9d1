"""Any optimizer behind any framework's interface. Import the module named after the framework."""
