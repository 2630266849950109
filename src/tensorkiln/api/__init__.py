"""The public interface. These modules import the compiler only when there is something to compile."""
